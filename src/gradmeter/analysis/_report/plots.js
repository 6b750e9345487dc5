// What the plots share: the page's state, a common axis of steps, and the two kinds of plot.

const state = { range: null, finding: null };
const BLUE = "#2563c9";
const RED = "#d12f35";
const AMBER = "#e08a00";
const GREY = "#a3abb8";
const PALETTE = [BLUE, AMBER, "#1a9872", "#9353c7", "#18a0c2", "#8c6844", "#d55fa4", "#67728a"];
const FONT = { family: getComputedStyle(document.documentElement).fontFamily, size: 12, color: "#5d6878" };
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  doubleClick: false,
  modeBarButtons: [["toImage"]],
};

const element = (id) => document.getElementById(id);

// Plotly reads labels as HTML, and names come from users.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function stepRange(run) {
  const margin = Math.max(0.5, (run.steps[1] - run.steps[0]) / 150);
  return state.range ?? [run.steps[0] - margin, run.steps[1] + margin];
}

function baseLayout(height) {
  const axis = { gridcolor: "#edf0f4", linecolor: "#c8ced8", zeroline: false, exponentformat: "e" };
  return {
    height,
    font: FONT,
    margin: { l: 64, r: 16, t: 26, b: 28 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    modebar: { bgcolor: "#fff" },
    hoverlabel: {
      bgcolor: "#fff",
      bordercolor: "#c8ced8",
      font: { ...FONT, color: "#1c2330" },
      namelength: -1,
    },
    xaxis: { ...axis, showline: true },
    yaxis: { ...axis, fixedrange: true },
  };
}

function stepLayout(run, height) {
  const layout = baseLayout(height);
  const range = stepRange(run);
  Object.assign(layout.xaxis, {
    range: [...range],
    tickformat: ",d",
    hoverformat: ",d",
    dtick: range[1] - range[0] < 12 ? 1 : undefined,
  });
  const step = state.finding?.step;
  const line = { color: RED, width: 1, dash: "dot" };
  layout.shapes =
    step === undefined
      ? []
      : [{ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line, layer: "below" }];
  return layout;
}

function valueAxis(layout, title, log, traces) {
  const values = traces
    .filter((trace) => !trace.yaxis)
    .flatMap((trace) => trace.y)
    .filter((y) => y > 0);
  const decades = Math.log10(
    values.reduce((a, b) => Math.max(a, b), 0) / values.reduce((a, b) => Math.min(a, b), Infinity),
  );
  const logarithmic = log && decades > 0;
  Object.assign(layout.yaxis, {
    title: { text: label(title), standoff: 8 },
    type: logarithmic ? "log" : "linear",
    tickformat: decades < 0.02 ? ".6~g" : ".3~g",
    range: decades === 0 && !traces[0].y.some((y) => y <= 0) ? [0, 2 * values[0]] : undefined,
    dtick: logarithmic && decades > 0.8 ? (decades < 2.2 ? "D2" : Math.ceil(decades / 6)) : undefined,
  });
}

function draw(id, traces, layout) {
  const plot = element(id);
  if (!plot.data) plot.replaceChildren();
  return Plotly.react(plot, traces, layout, CONFIG).then(() => {
    // Handlers are lost when a plot gives way to a note, so they are set again each time.
    for (const [event, handler] of Object.entries(plot.handlers ?? {})) {
      plot.removeAllListeners(event);
      plot.on(event, handler);
    }
  });
}

function drawNote(id, text) {
  const plot = element(id);
  Plotly.purge(plot);
  const note = Object.assign(document.createElement("p"), { className: "empty", textContent: text });
  plot.replaceChildren(...(text ? [note] : []));
}

function line(run, { steps, values }, name, color, width = 1.4) {
  const [first, end] = visible(steps, stepRange(run));
  const columns = Array.from({ length: end - first }, (_, i) => first + i).filter(
    (i) => !Number.isNaN(values[i]),
  );
  const y = columns.map((i) => (Number.isFinite(values[i]) ? values[i] : null));
  // A point between two gaps has no line to show it.
  const size = y.map((_, i) => (y.length <= 100 || (y[i - 1] == null && y[i + 1] == null) ? 4 : 0));
  return {
    x: columns.map((i) => steps[i]),
    y,
    name: label(name),
    mode: size.includes(4) ? "lines+markers" : "lines",
    line: { color, width },
    marker: { color, size, opacity: 1, line: { width: 0 } },
    hovertemplate: "%{y:.4~g}",
  };
}

// Marks along the top of a plot, for steps that have no value to stand on.
function marks(steps, name, color, symbol, height = 0.97) {
  const x = Array.from(steps);
  const marker = { color, symbol, size: 8 };
  return {
    x,
    y: x.map(() => height),
    yaxis: "y2",
    name,
    mode: "markers",
    marker,
    hovertemplate: `${name}<extra></extra>`,
  };
}

function notFinite({ steps, values }) {
  return marks(
    steps.filter((_, i) => values[i] === Infinity),
    "not finite",
    "#111",
    "x",
  );
}

function drawLines(run, id, traces, { title, log = false, height = 220, legend = true }) {
  const layout = stepLayout(run, height);
  const shown = traces.filter((trace) => trace.x.length);
  valueAxis(layout, title, log, shown);
  layout.yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  layout.hovermode = "x unified";
  layout.showlegend = legend && shown.length > 1;
  if (!layout.showlegend) layout.margin.t = 8;
  return draw(id, shown, layout);
}
