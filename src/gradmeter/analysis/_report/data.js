// Unpacks what payload.py packed. In every array, NaN is "not measured" and Infinity is "not finite".

async function loadRun() {
  const text = atob(document.getElementById("payload").textContent);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  const headerEnd = 4 + new DataView(buffer).getUint32(0, true);
  const body = new Uint8Array(buffer, headerEnd);
  const header = new TextDecoder().decode(buffer.slice(4, headerEnd));
  const run = JSON.parse(header, (_, value) => (value?.bytes ? unpack(body, value) : value));

  run.curves = new Map(run.curves.map((curve) => [curve.key, curve]));
  for (const grid of run.grids) grid.names = run.names[grid.names];
  let offset = 0;
  for (const matrix of run.spectra.matrices) {
    matrix.rows = matrix.steps.map(() =>
      run.spectra.values.subarray(offset, (offset += matrix.indices.length)),
    );
  }
  return run;
}

function unpack(body, { at, count, bytes, running }) {
  const values = running ? new Float64Array(count) : new Float32Array(count);
  const raw = new Uint8Array(values.buffer);
  const size = values.BYTES_PER_ELEMENT;
  for (let plane = 0; plane < bytes; plane++) {
    for (let i = 0; i < count; i++) raw[i * size + size - bytes + plane] = body[at + plane * count + i];
  }
  if (running) for (let i = 1; i < count; i++) values[i] += values[i - 1];
  return values;
}

// A thinned grid gives way to its exact steps when the page is zoomed in on a finding.
function findGrid(run, source, metric) {
  const grid = run.grids.find((found) => found.source === source && found.metric === metric);
  const [from, to] = state.range ?? [NaN, NaN];
  const detail = grid?.details.find(({ steps }) => steps[0] - 1 <= from && to <= steps.at(-1) + 1);
  return detail ? { ...grid, ...detail, low: null } : grid;
}

// One subject of a grid as a curve. `side` is "high" or "low".
function gridRow(grid, row, side = "high") {
  const count = grid.steps.length;
  return { steps: grid.steps, values: (grid[side] ?? grid.high).subarray(row * count, (row + 1) * count) };
}

// The columns within `range`, and one more on each side so that lines reach the edges.
function visible(steps, [from, to]) {
  let first = 0;
  let end = steps.length;
  while (first + 1 < end && steps[first + 1] <= from) first++;
  while (end - 2 >= first && steps[end - 2] >= to) end--;
  return [first, end];
}

function median(values) {
  const sorted = values.filter((value) => Number.isFinite(value) && value !== 0).sort();
  return sorted[sorted.length >> 1];
}

function format(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "not measured" : "not finite";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(2) : String(Number(value.toPrecision(3)));
}
