// The plots of the whole model: loss, norm, workers and noise scale.

const MOST_WORKER_LINES = PALETTE.length;

function curveLines(run, entries) {
  return entries
    .filter(([key]) => run.curves.has(key))
    .map(([key, ...look]) => line(run, run.curves.get(key), ...look));
}

function drawLoss(run) {
  const loss = run.curves.get("loss");
  if (!loss)
    return drawNote("loss-plot", "No loss was recorded. Call meter.record(loss=loss) before each step.");
  const options = { title: "loss", log: element("log-loss").checked, height: 180, legend: false };
  return drawLines(run, "loss-plot", [line(run, loss, "loss", "#39445a"), notFinite(loss)], options);
}

function drawNorm(run) {
  const norm = run.curves.get("grad/norm");
  if (!norm) return drawNote("norm-plot", "The run has no grad/norm.");
  const clipped = run.curves.has("clip/norm_after");
  const spikes = run.findings.filter(({ kind }) => kind === "spike");
  const [from, to] = stepRange(run);
  const rings = spikes.filter(({ step }) => from <= step && step <= to);
  const traces = [
    ...curveLines(run, [
      ["clip/norm_after", "after clipping", AMBER],
      ["grad/norm", clipped ? "before clipping" : "gradient norm", BLUE],
    ]),
    {
      x: rings.map(({ step }) => step),
      y: rings.map(({ evidence }) => evidence.norm),
      name: "spike",
      mode: "markers",
      marker: { color: RED, size: 11, symbol: "circle-open", line: { width: 2 } },
      hoverinfo: "skip",
    },
    marks(run.marks.nonfinite, "not finite", "#111", "x"),
    marks(run.marks.skipped, "skipped", RED, "triangle-up", 0.03),
  ];
  return drawLines(run, "norm-plot", traces, {
    title: "gradient norm",
    log: element("log-norm").checked,
    height: 250,
  });
}

function drawOther(run) {
  const key = element("other-key").value;
  const curve = run.curves.get(key);
  if (!curve) return drawNote("other-plot", "");
  const options = {
    title: key,
    log: !key.startsWith("lr/") && curve.values.every((value) => value > 0),
    height: 140,
    legend: false,
  };
  return drawLines(run, "other-plot", [line(run, curve, key, PALETTE[2]), notFinite(curve)], options);
}

function workerLines(run, grid, side) {
  return grid.names.flatMap((name, row) => {
    const curve = gridRow(grid, row, side);
    const chosen = name === `rank:${state.finding?.rank}`;
    const broken = {
      ...notFinite(gridRow(grid, row)),
      name: `${label(name)} not finite`,
      hovertemplate: " ",
    };
    broken.marker.color = PALETTE[row];
    return [line(run, curve, name, PALETTE[row], chosen ? 2.4 : 1.2), broken];
  });
}

function drawWorkerNorms(run) {
  const grid = findGrid(run, "workers", "norm");
  if (!grid)
    return drawNote(
      "worker-plot",
      "To see each worker's own norm, add gradmeter.track.Noise(batch_size) to track=.",
    );
  if (grid.names.length > MOST_WORKER_LINES) {
    return drawHeat(run, "worker-plot", grid, {
      rows: [...grid.names.keys()],
      side: "high",
      relative: true,
      chosen: `rank:${state.finding?.rank}`,
    });
  }
  return drawLines(run, "worker-plot", workerLines(run, grid, "high"), {
    title: "norm before reduction",
    log: true,
  });
}

function drawAgreement(run) {
  const grid = findGrid(run, "workers", "agreement");
  if (grid?.names.length > MOST_WORKER_LINES) {
    return drawHeat(run, "agreement-plot", grid, {
      rows: [...grid.names.keys()],
      side: "low",
      relative: false,
    });
  }
  const traces = [
    ...(grid ? workerLines(run, grid, "low") : []),
    ...curveLines(run, [["workers/correlation", "mean correlation", "#39445a"]]),
  ];
  if (!traces.length)
    return drawNote(
      "agreement-plot",
      "To see whether workers agree, add gradmeter.track.Correlation() to track=.",
    );
  return drawLines(run, "agreement-plot", traces, { title: "cosine with the others", height: 190 });
}

function drawNoise(run) {
  const scale = run.curves.get("noise/scale");
  if (!scale)
    return drawNote("noise-plot", "To estimate it, add gradmeter.track.Noise(batch_size) to track=.");
  if (!scale.values.some(Number.isFinite))
    return drawNote("noise-plot", "It needs at least two workers or micro-batches in a step.");
  const options = { title: "examples", log: !scale.values.some((value) => value <= 0), height: 190 };
  return drawLines(run, "noise-plot", [line(run, scale, "noise scale", PALETTE[3])], options);
}
