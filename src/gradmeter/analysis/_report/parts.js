// The plots of a model's and a job's parts: attention, activations, routers, experts and workers.

const PART_PLOTS = [
  {
    section: "attention",
    id: "logit",
    key: "attention/max_logit",
    title: "largest attention logit",
    colour: "absolute",
  },
  {
    section: "attention",
    id: "entropy",
    key: "attention/entropy",
    title: "attention entropy of the sharpest head",
  },
  { section: "activations", id: "activation", key: "act/rms", title: "rms of each output" },
  {
    section: "activations",
    id: "activation-gradient",
    key: "act_grad/rms",
    title: "rms of each output's gradient",
  },
  {
    section: "experts",
    id: "load",
    key: "router/max_load",
    title: "busiest expert's tokens ÷ an even share",
  },
  { section: "experts", id: "idle", key: "router/idle", title: "experts with no token" },
  {
    section: "experts",
    id: "expert",
    key: "grad/expert_norm",
    title: "each expert's gradient norm",
    colour: "absolute",
    isWide: true,
  },
  {
    section: "workers",
    id: "worker",
    key: "workers/norm",
    title: "each worker's gradient norm",
    isWide: true,
  },
  {
    section: "workers",
    id: "agreement",
    key: "workers/agreement",
    title: "cosine with the other workers",
    isWide: true,
  },
];
const WHOLE_PLOTS = [
  { section: "workers", id: "noise", key: "noise/scale", title: "noise scale, in examples" },
  {
    section: "workers",
    id: "correlation",
    key: "workers/correlation",
    title: "mean correlation between workers",
  },
];

// Several runs are compared by their worst modules. One run has a line for each part, or a heat map of many.
function partsFigure({ key, title: about, colour }, width) {
  if (hasSeveralRuns() && runsWith(key).length)
    return keyFigure(key, `${about}, in the worst module (${key})`);
  const grid = chosenRun().grids.get(key);
  const title = withRun(`${about} (${key})`);
  if (!grid) return { title, note: "It was not measured." };
  const finding = chosenFinding() ?? chosenRun().findings[0];
  const chosen = grid.subject === "rank" ? `rank:${finding?.rank}` : finding?.parameter;
  if (grid.names.length > PALETTE.length) return heatFigure(title, grid, width, { chosen, colour });
  const lines = grid.names.map((name, row) =>
    line(gridRow(grid, row, worstSide(key)), shorten(name, 24), PALETTE[row], {
      width: name === chosen ? 2.4 : 1.2,
    }),
  );
  return linesFigure(title, lines, { log: !isLinear(key), height: 210, legend: true });
}

function partPanels() {
  const isMeasured = (series) => series?.values.some(Number.isFinite);
  return [
    ...PART_PLOTS.filter(({ key }) => report.runs.some((run) => run.grids.has(key))).map((plot) => ({
      ...plot,
      figure: (width) => partsFigure(plot, width),
    })),
    ...WHOLE_PLOTS.filter(({ key }) => report.runs.some((run) => isMeasured(run.curves.get(key)))).map(
      (plot) => ({
        ...plot,
        figure: () => keyFigure(plot.key, plot.title),
      }),
    ),
  ];
}
