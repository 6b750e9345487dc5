"""Made-up runs, for cases that must be exact or long. test_planted.py uses real training."""

import numpy as np

from gradmeter._format.writer import Row, RunWriter

NAMES = ["embed.weight", *(f"blocks.{n}.up.{leaf}" for n in range(3) for leaf in ("weight", "bias"))]
LAYER = "blocks.1.up.weight"


class Sketch:
    """A healthy run to plant faults in. `sketch[key]` is indexed by step; `every` leaves gaps."""

    def __init__(self, steps=300, names=NAMES, ranks=1, seed=0, noise=0.1, dtype="float32"):
        self.steps, self.names, self.random = steps, names, np.random.default_rng(seed)
        self.series, self.every, self.spectra = {}, {}, {}
        self.description = {
            "ranks": ranks,
            "parameters": [
                {"name": name, "shape": [64] if name.endswith("bias") else [64, 64], "dtype": dtype}
                for name in names
            ],
        }
        self.add("loss", 1 + 3 / np.sqrt(1 + np.arange(steps + 1) / 20), noise=0.02)
        shared = self._wobble(noise)
        for name in names:
            self.add(f"grad/norm/{name}", shared * (0.05 if name.endswith("bias") else 0.3), noise)

    def __getitem__(self, key):
        return self.series[key]

    def add(self, key, level, noise=0.0, every=1):
        self.series[key], self.every[key] = level * self._wobble(noise), every
        return self.series[key]

    def add_layers(self, family, level, noise=0.05, every=10):
        for name in self.names:
            self.add(f"{family}/{name}", level, noise, every)

    def add_workers(self, family="workers/norm", level=1.0, noise=0.1, every=1):
        for rank in range(self.description["ranks"]):
            self.add(f"{family}/rank:{rank}", level, noise, every)

    def norm(self):
        return np.sqrt(sum(self[f"grad/norm/{name}"] ** 2 for name in self.names))

    def scale(self, steps, factor):
        for name in self.names:
            self[f"grad/norm/{name}"][steps] *= factor

    def clip(self, limit):
        with np.errstate(invalid="ignore"):
            factor = self.add("clip/factor", np.minimum(1, limit / self.norm()))
            self.add("clip/norm_after", factor * self.norm())

    def write(self, folder, batch=50, first=1, last=None):
        writer = RunWriter(folder, self.description)
        rows = self.rows(first, last or self.steps)
        for start in range(0, len(rows), batch):
            writer.write(rows[start : start + batch])
        writer.close()
        return folder

    def rows(self, first, last):
        keys = np.array(["grad/norm", *self.series])
        every = np.array([1, *self.every.values()])
        values = np.stack([self.norm(), *self.series.values()], axis=1)
        rows = []
        for step in range(first, last + 1):
            measured = (step % every == 0) | (step == 1)
            spectra = self.spectra.get(step, {})
            rows.append(Row(step, tuple(keys[measured].tolist()), values[step, measured], spectra))
        return rows

    def _wobble(self, noise):
        return np.exp(noise * self.random.standard_normal(self.steps + 1))


def eventful(steps=300, names=NAMES, ranks=4):
    """Every tracker on, a spike on rank 2 at step 173, and a skipped NaN at step 220."""
    sketch = Sketch(steps, names, ranks)
    sketch.add_workers()
    sketch.add_workers("workers/agreement", 0.5, every=10)
    sketch.add_layers("update/ratio", 1e-3)
    sketch.add_layers("update/zero_fraction", 0.0)
    sketch.add_layers("param/stable_rank", 20, every=100)
    sketch.add("lr/0", 1e-3)
    sketch.add("noise/scale", 200, noise=0.1)
    sketch.add("drift/count", 0, every=100)
    for step in range(100, steps + 1, 100):
        sketch.spectra[step] = {f"param/spectrum/{name}": step / np.arange(1.0, 65) for name in names}
    sketch[f"grad/norm/{names[3]}"][173] *= 80
    sketch["workers/norm/rank:2"][173] *= 100
    sketch[f"grad/norm/{names[1]}"][220] = np.nan
    sketch.add("skip/skipped", 0)[220] = 1
    sketch.clip(1.0)
    return sketch


def places(findings):
    return [(found["kind"], found["step"], found["parameter"], found["rank"]) for found in findings]
