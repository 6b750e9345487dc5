// The heat map of layers, and one layer's history and spectra.

const chosenGrid = (run) => findGrid(run, element("source").value, element("metric").value);

// Grids whose subjects are parameters, as opposed to ranks.
const layerGrids = (run) => run.grids.filter((grid) => !/^rank:\d+$/.test(grid.names[0]));

function drawLayers(run) {
  const grid = chosenGrid(run);
  if (!grid) return drawNote("heat-plot", "The run has no keys for single parameters.");
  const wanted = element("filter").value.trim().toLowerCase();
  const rows = [...grid.names.keys()].filter((row) => grid.names[row].toLowerCase().includes(wanted));
  if (!rows.length) return drawNote("heat-plot", "No name contains that text.");
  element("colour").disabled = isLinear(grid);
  const relative = element("colour").value === "relative";
  return drawHeat(run, "heat-plot", grid, {
    rows,
    relative,
    side: element("extreme").value,
    chosen: state.layer,
  });
}

function drawHistory(run) {
  const grid = chosenGrid(run);
  const row = grid?.names.indexOf(state.layer) ?? -1;
  if (row < 0) return drawNote("history-plot", "This metric was not measured for this parameter.");
  const [high, low] = ["high", "low"].map((side) => gridRow(grid, row, side));
  const key = `${grid.source}/${grid.metric}`;
  const traces = grid.low
    ? [
        line(run, low, "lowest", "#8fb1e6", 1),
        { ...line(run, high, "highest", BLUE, 1.2), fill: "tonexty", fillcolor: "#2563c922" },
      ]
    : [line(run, high, key, BLUE)];
  const log = !isLinear(grid) && !low.values.some((value) => value <= 0);
  return drawLines(run, "history-plot", [...traces, notFinite(high)], { title: key, log, height: 280 });
}

function drawSpectrum(run) {
  const { matrices } = run.spectra;
  const source = element("spectrum-source").value;
  const matrix = matrices.find((found) => found.source === source && found.name === state.layer);
  if (!matrix) {
    const advice = "To see singular values, add gradmeter.track.MatrixNorms(spectrum=True) to track=.";
    return drawNote("spectrum-plot", matrices.length ? "No spectrum was kept for this parameter." : advice);
  }
  const traces = matrix.rows.map((values, i) => ({
    x: matrix.indices,
    y: Array.from(values, (value) => (Number.isFinite(value) ? value : null)),
    name: `step ${matrix.steps[i].toLocaleString("en")}`,
    mode: values.length > 1 ? "lines" : "markers",
    line: { width: 1.6, color: `hsl(218, 68%, ${80 - (55 * (i + 1)) / matrix.rows.length}%)` },
    hovertemplate: "%{y:.4~g}",
  }));
  const layout = {
    ...baseLayout(280),
    hovermode: "x unified",
    showlegend: true,
    legend: { font: { size: 11 } },
  };
  valueAxis(layout, "singular value", true, traces);
  Object.assign(layout.xaxis, { title: { text: "index", standoff: 4 }, fixedrange: true });
  Object.assign(layout.margin, { t: 8, b: 40 });
  return draw("spectrum-plot", traces, layout);
}
