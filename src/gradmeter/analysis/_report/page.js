// Connects the controls and the findings to the plots.

const PLOTS = {
  "loss-plot": drawLoss,
  "norm-plot": drawNorm,
  "other-plot": drawOther,
  "heat-plot": drawLayers,
  "history-plot": drawHistory,
  "spectrum-plot": drawSpectrum,
  "worker-plot": drawWorkerNorms,
  "agreement-plot": drawAgreement,
  "noise-plot": drawNoise,
};
const LAYER_PLOTS = ["heat-plot", "history-plot", "spectrum-plot"];
const LOW_IS_BAD = new Set(["rank", "stable_rank", "effective_rank", "min_abs"]);

// Where each kind of finding shows best. `grids` are in order of preference.
const rankGrids = (source) =>
  ["effective_rank", "rank", "stable_rank", "condition_number"].map((metric) => [source, metric]);
const PLACES = {
  diverged: { section: "curves", grids: [["grad", "norm"]] },
  loss_spike: { section: "curves", grids: [["grad", "norm"]], zoom: true },
  stalled: { section: "curves", grids: [] },
  no_gradient: { section: "curves", grids: [["grad", "norm"]], side: "low" },
  zero_lr: { section: "curves", grids: [], curve: "lr/0" },
  spike: { section: "curves", grids: [["grad", "norm"]], zoom: true },
  nonfinite: { section: "curves", grids: [["grad", "norm"]], zoom: true },
  skipping: { section: "curves", grids: [["grad", "norm"]], zoom: true },
  growth: { section: "curves", grids: [["grad", "norm"]] },
  always_clipped: { section: "curves", grids: [], curve: "clip/factor" },
  dead: { section: "layers", grids: [["grad", "norm"]], side: "low" },
  update_ratio: { section: "layers", grids: [["update", "ratio"]], colour: "absolute" },
  lost_updates: { section: "layers", grids: [["update", "zero_fraction"]] },
  rank_collapse: {
    section: "layer",
    grids: ["param", "update_no_decay", "update", "grad"].flatMap(rankGrids),
  },
  odd_worker: { section: "workers", grids: [] },
  drift: {
    section: "curves",
    grids: [
      ["drift", "param"],
      ["drift", "grad"],
    ],
    curve: "drift/count",
  },
};

async function redraw(run, ids = Object.keys(PLOTS)) {
  document.body.ariaBusy = "true";
  const [from, to] = stepRange(run).map((step) =>
    Math.round(Math.min(Math.max(step, run.steps[0]), run.steps[1])),
  );
  element("range").textContent = `Steps ${from.toLocaleString("en")} to ${to.toLocaleString("en")}`;
  element("whole-run").hidden = !state.range;
  await Promise.all(ids.map((id) => PLOTS[id](run)));
  document.body.ariaBusy = "false";
}

// Fills a list, and keeps its choice or takes the first of `preferred` that it offers.
function offer(id, values, preferred = []) {
  const select = element(id);
  const choices = [...new Set(values)];
  const choice = [...preferred, select.value, choices[0]].find((value) => choices.includes(value));
  select.replaceChildren(...choices.map((value) => new Option(value, value, false, value === choice)));
  select.parentElement.hidden = !choices.length;
}

function chooseGrid(run, source, metric, layer = state.layer) {
  const grids = layerGrids(run);
  offer(
    "source",
    grids.map((grid) => grid.source),
    [source],
  );
  const metrics = grids.filter((grid) => grid.source === element("source").value).map((grid) => grid.metric);
  offer("metric", metrics, [metric, "norm"]);
  element("extreme").value = LOW_IS_BAD.has(element("metric").value) ? "low" : "high";
  offer("layer-name", chosenGrid(run)?.names ?? [], [layer]);
  state.layer = element("layer-name").value;
}

function chooseFinding(run, link) {
  const finding = (state.finding = run.findings[link.dataset.finding]);
  const place = PLACES[finding.kind];
  const grids = place.grids.map((key) => findGrid(run, ...key)).filter(Boolean);
  const grid = grids.find(({ names }) => names.includes(finding.parameter)) ?? grids[0];
  if (grid) {
    chooseGrid(run, grid.source, grid.metric, finding.parameter ?? state.layer);
    offer(
      "spectrum-source",
      run.spectra.matrices.map(({ source }) => source),
      [grid.source],
    );
    element("colour").value = place.colour ?? "relative";
    element("filter").value = "";
  }
  if (place.side) element("extreme").value = place.side;
  if (run.curves.has(place.curve)) element("other-key").value = place.curve;
  const around = [
    Math.max(finding.step - run.context, run.steps[0]) - 0.5,
    Math.min(finding.step + run.context, run.steps[1]) + 0.5,
  ];
  state.range = place.zoom ? around : null;
  for (const item of document.querySelectorAll(".finding"))
    item.classList.toggle("chosen", item.contains(link));
  return redraw(run);
}

function connect(run) {
  const on = (id, ids, act = () => {}) =>
    element(id).addEventListener("input", () => {
      act();
      redraw(run, ids);
    });
  const zoom = (range) => {
    state.range = range;
    redraw(run);
  };
  on("log-loss", ["loss-plot"]);
  on("log-norm", ["norm-plot"]);
  on("other-key", ["other-plot"]);
  on("spectrum-source", ["spectrum-plot"]);
  on("layer-name", LAYER_PLOTS, () => (state.layer = element("layer-name").value));
  for (const id of ["colour", "extreme", "filter"]) on(id, ["heat-plot"]);
  for (const id of ["source", "metric"])
    on(id, LAYER_PLOTS, () => chooseGrid(run, element("source").value, element("metric").value));
  element("whole-run").addEventListener("click", () => zoom(null));

  for (const id of Object.keys(PLOTS)) {
    element(id).handlers = {
      plotly_relayout: (change) =>
        "xaxis.range[0]" in change &&
        zoom([0, 1].map((end) => change[`xaxis.range[${end}]`] ?? stepRange(run)[end])),
      plotly_doubleclick: () => zoom(null),
    };
  }
  element("heat-plot").handlers.plotly_click = ({ points }) => {
    state.layer = element("layer-name").value = chosenGrid(run).names[points[0].customdata];
    redraw(run, LAYER_PLOTS);
  };
  for (const link of document.querySelectorAll("[data-finding]")) {
    if (link.dataset.place === "main") link.hash = PLACES[run.findings[link.dataset.finding].kind].section;
    link.addEventListener("click", () => chooseFinding(run, link));
  }
  let resizing;
  addEventListener("resize", () => {
    clearTimeout(resizing);
    resizing = setTimeout(() => redraw(run, ["heat-plot", "worker-plot", "agreement-plot"]), 200);
  });
}

async function start() {
  const run = await loadRun();
  const drawn = ["loss", "grad/norm", "clip/norm_after"];
  offer(
    "other-key",
    [...run.curves.keys()].filter((key) => !drawn.includes(key)),
    ["lr/0"],
  );
  offer(
    "spectrum-source",
    run.spectra.matrices.map(({ source }) => source),
    ["param"],
  );
  const named = run.findings.find(({ parameter }) => parameter !== null)?.parameter;
  chooseGrid(run, "grad", "norm", named ?? run.spectra.matrices[0]?.name);
  connect(run);
  await redraw(run);
}

start().catch((error) => {
  Object.assign(element("problem"), {
    hidden: false,
    textContent: `The plots could not be drawn: ${error.message}`,
  });
  throw error;
});
