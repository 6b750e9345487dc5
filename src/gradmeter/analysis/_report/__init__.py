"""One HTML file that holds a run's findings and plots, with the code that draws them."""

from importlib.resources import files
from pathlib import Path

import jinja2
import plotly.offline

from ... import __version__
from .._findings import examine
from .._findings.diagnosis import Diagnosis
from .._findings.finding import SEVERITIES
from .._findings.verdict import most_urgent, verdict, worst_severity
from .._output import replacing
from .._recording import Recording
from .curves import CONTEXT, Curves
from .grids import Grids
from .payload import Payload
from .spectra import spectra

_MOST_FINDINGS = 200
_SCRIPTS = ("data.js", "plots.js", "heat.js", "curves.js", "layers.js", "page.js")


def write_report(recording: Recording, path: Path | None) -> tuple[Path, Diagnosis]:
    """Writes the report, by default into the run folder. Returns its path and the run's diagnosis."""
    if path is None:
        source = recording.reader.path
        path = source / "report.html" if source.is_dir() else source.with_suffix(".html")
    with replacing(
        path, recording.reader.files
    ) as file:  # Opened first, so that a bad path fails before a long run is read.
        curves, grids = Curves(recording), Grids(recording)
        diagnosis = examine(recording, [*curves.families, *grids.families], [curves.add, grids.add])
        findings = diagnosis.findings()
        shown = sorted(
            most_urgent(findings, _MOST_FINDINGS), key=lambda own: SEVERITIES.index(own["severity"])
        )
        payload = Payload()
        data = {
            "steps": [recording.first_step, recording.last_step],
            "findings": shown,
            "context": CONTEXT,
            "curves": curves.pack(payload, shown),
            "marks": curves.marks(payload),
            **grids.pack(payload, shown),
            "spectra": spectra(recording, payload),
        }
        assets = files(__package__)
        template = jinja2.Template(
            (assets / "page.html").read_text("utf-8"), autoescape=True, undefined=jinja2.StrictUndefined
        )
        page = template.render(
            name=recording.name,
            summary=recording.summary(),
            settings=_settings(recording),
            tiles=curves.tiles(),
            findings=shown,
            total=len(findings),
            verdict=verdict(findings, recording.span),
            severity=worst_severity(findings) or "none",
            remarks=recording.reader.remarks,
            coverage=diagnosis.coverage().sentences(),
            version=__version__,
            payload=payload.encode(data),
            style=(assets / "style.css").read_text("utf-8"),
            plotly=plotly.offline.get_plotlyjs(),
            script="\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS),
        )
        file.write(page.encode(errors="replace"))
    return path, diagnosis


def _settings(recording: Recording) -> dict[str, str]:
    values = {name: recording.options.get(name) for name in ("clip", "skip", "track")}
    values["torch"] = recording.description.get("torch")
    return {
        name: ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in values.items()
        if value
    }
