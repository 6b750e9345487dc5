// A heat map of subject by step. Cells are pooled here until each is wider than a pixel, since a browser
// that is left to shrink the picture drops whole columns, and a spike with them.

const LINEAR_METRICS = new Set(["mean", "zero_fraction", "nonfinite", "agreement"]);
const DIVERGING = [
  [0, "#1d4f9e"],
  [0.25, "#7fa9de"],
  [0.5, "#f6f6f4"],
  [0.75, "#ee9470"],
  [1, "#a8141f"],
];
const SPECIAL = [
  [0, GREY],
  [1, "#111"],
];
const CELL_PIXELS = 3;
const MOST_HEAT_HEIGHT = 900;

const isLinear = (grid) => LINEAR_METRICS.has(grid.metric) || grid.source === "drift";

// The first column of each pool, and the steps at the pools' edges.
function poolColumns(run, steps, pixels) {
  const range = stepRange(run);
  const least = ((range[1] - range[0]) * CELL_PIXELS) / pixels;
  const [first, end] = visible(steps, range);
  const starts = [first];
  for (let i = first + 1; i < end; i++) if (steps[i] - steps[starts.at(-1)] >= least) starts.push(i);
  const last = Math.max(steps[end] ?? Math.min(run.steps[1] + 1, range[1] + 1), steps[starts.at(-1)] + least);
  return {
    starts: [...starts, end],
    edges: [...starts.map((i) => steps[i]), last].map((step) => step - 0.5),
  };
}

function poolCells(grid, rows, starts, { side, relative }) {
  const linear = isLinear(grid);
  const sign = side === "high" ? 1 : -1;
  const cells = starts.slice(1).map(() => ({ value: NaN, shade: NaN, row: rows[0] }));
  for (const row of rows) {
    const [shown, high] = [side, "high"].map((which) => gridRow(grid, row, which).values);
    const usual = relative && !linear ? Math.abs(median(shown)) : 1;
    cells.forEach((cell, pool) => {
      for (let i = starts[pool]; i < starts[pool + 1] && cell.value !== Infinity; i++) {
        const value = high[i] === Infinity ? Infinity : shown[i];
        const shade = linear ? value : value && Math.log10(Math.abs(value) / usual);
        const order = value === 0 && !linear ? -Infinity : shade;
        if (
          value === Infinity ||
          sign * order > sign * cell.order ||
          (Number.isNaN(cell.value) && !Number.isNaN(value))
        ) {
          Object.assign(cell, { value, shade, order, row, step: grid.steps[i] });
        }
      }
    });
  }
  for (const cell of cells)
    cell.special = cell.value === Infinity ? 1 : cell.value === 0 && !linear ? 0 : null;
  return cells;
}

function colours(grid, relative, shades) {
  const colorbar = {
    thickness: 10,
    outlinewidth: 0,
    len: 200,
    lenmode: "pixels",
    y: 1,
    yanchor: "top",
    ypad: 0,
  };
  if (isLinear(grid)) return { colorscale: "Viridis", colorbar };
  if (relative) {
    Object.assign(colorbar, {
      tickvals: [-1, -0.477, 0, 0.477, 1],
      ticktext: ["÷10", "÷3", "usual", "×3", "×10"],
    });
    return { colorscale: DIVERGING, zmin: -1.1, zmax: 1.1, colorbar };
  }
  const sorted = Float32Array.from(shades.flat().filter((shade) => shade !== null)).sort();
  // One layer whose gradient is only rounding would otherwise take most of the scale.
  const [zmin, zmax] = [Math.max(sorted[0], sorted.at(-1) - 6), sorted.at(-1) + 1e-3];
  colorbar.tickvals = [0, 1, 2, 3, 4].map((i) => zmin + ((zmax - zmin) * i) / 4);
  colorbar.ticktext = colorbar.tickvals.map((shade) => format(10 ** shade));
  return { colorscale: "Viridis", zmin, zmax, colorbar };
}

function drawHeat(run, id, grid, options) {
  const { rows, chosen } = options;
  const height = Math.min(Math.max(rows.length * 14, 200), rows.length > 150 ? MOST_HEAT_HEIGHT : 560);
  const perPool = Math.ceil((rows.length * 2) / height);
  const pools = Array.from({ length: Math.ceil(rows.length / perPool) }, (_, i) =>
    rows.slice(i * perPool, (i + 1) * perPool),
  );
  const width = element(id).clientWidth;
  const letters = Math.min(44, Math.floor(width / 22));
  const shorten = (name) => (name.length > letters ? `…${name.slice(1 - letters)}` : name);
  const longest = rows.reduce((most, row) => Math.max(most, shorten(grid.names[row]).length), 0);

  const layout = stepLayout(run, height + 40);
  Object.assign(layout.margin, { l: Math.max(64, 16 + 6.2 * longest), r: 76, t: 8 });
  const { starts, edges } = poolColumns(
    run,
    grid.steps,
    Math.max(60, width - layout.margin.l - layout.margin.r),
  );
  const cells = pools.map((pool) => poolCells(grid, pool, starts, options));
  const each = (pick) => cells.map((row) => row.map(pick));

  const marked = pools.findIndex((pool) => pool.some((row) => grid.names[row] === chosen));
  const stride = Math.ceil((pools.length * 13) / height);
  const ticks = [...pools.keys()].filter((i) => (i - Math.max(marked, 0)) % stride === 0);
  const tick = (i) =>
    i === marked ? `<b>${label(shorten(chosen))}</b>` : label(shorten(grid.names[pools[i][0]]));
  Object.assign(layout.yaxis, {
    range: [pools.length - 0.5, -0.5],
    tickvals: ticks,
    ticktext: ticks.map(tick),
    tickfont: { size: 11 },
    showgrid: false,
  });
  layout.xaxis.showgrid = false;

  const names = grid.names.map(label);
  const shades = each((cell) => (cell.special === null && Number.isFinite(cell.shade) ? cell.shade : null));
  const common = {
    type: "heatmap",
    x: edges,
    y0: 0,
    dy: 1,
    hoverongaps: false,
    hoverinfo: "text",
    text: each(
      (cell) => `${names[cell.row]}<br>${grid.low ? "from " : ""}step ${cell.step}: ${format(cell.value)}`,
    ),
    customdata: each((cell) => cell.row),
  };
  const layers = [
    { ...common, z: shades, ...colours(grid, options.relative, shades) },
    { ...common, z: each((cell) => cell.special), zmin: 0, zmax: 1, colorscale: SPECIAL, showscale: false },
  ];
  return draw(
    id,
    layers.filter(({ z }) => z.some((row) => row.some((value) => value !== null))),
    layout,
  );
}
