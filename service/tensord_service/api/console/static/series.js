// One column and its scan. A record is a row that sets or equals the running minimum or maximum.

const NAMES = {
  cummin: "Running minimum",
  cummax: "Running maximum",
  cumsum: "Running sum",
  cumprod: "Running product",
  logcumsumexp: "Running log-sum-exp",
};
const BUCKETS = 1500; // about one for each pixel of a wide plot

const isDrawable = (value) => Math.abs(value) <= 1e304; // plotly leaves a larger one out of its axis's range

export class Series {
  /** Take the reply to a scan of one column, which was requested with `echo`. */
  constructor({ outputs, table }, op, reverse) {
    Object.assign(this, { op, reverse, name: NAMES[op], column: table.columns[0], dates: table.dates });
    this.input = outputs.get("input");
    this.running = outputs.get("values") ?? outputs.get("out");
    this.length = this.input.size;
    this.records = null; // for cummin and cummax, the rows that are records, in the scan's order
    this.last = null; // the last row of the scan that has a value
    this.undrawn = 0; // how many rows are NaN or too large to draw

    const indices = outputs.get("indices");
    if (indices) this.records = [];
    for (let step = 0; step < this.length; step++) {
      const row = this.rowAt(step);
      if (this.input.isMissing(row)) continue;
      this.last = row;
      if (indices?.number(row) === row) this.records.push(row);
      if (!isDrawable(this.input.number(row)) || !isDrawable(this.running.number(row))) this.undrawn++;
    }
  }

  rowAt(step) {
    return this.reverse ? this.length - 1 - step : step;
  }

  date(row) {
    return this.dates?.cells[row] ?? "";
  }

  /** Return the records from row `first` to row `last`. Of those that fall on one pixel, only the best is kept. */
  recordPoints(first, last) {
    const [width, best] = [bucketWidth(first, last), new Map()];
    for (const row of this.records ?? []) {
      const isShown = first <= row && row <= last && isDrawable(this.running.number(row));
      if (isShown) best.set(Math.floor(row / width), row);
    }
    const x = [...best.values()];
    return { x, y: x.map((row) => this.running.number(row)) };
  }
}

function bucketWidth(first, last) {
  return last - first < 4 * BUCKETS ? 1 : Math.ceil((last - first + 1) / BUCKETS);
}

/**
 * Return a line through the rows from `first` to `last`. Where many rows share a pixel it keeps their ends and their
 * extremes, so no spike is lost. A null breaks the line. With `bridges` a missing row does not, as a scan skips it.
 */
export function linePoints(tensor, first, last, { bridges = false } = {}) {
  const [width, x, y] = [bucketWidth(first, last), [], []];
  for (let begin = first; begin <= last; begin += width) {
    let [start, low, high, end, isBroken] = [null, null, null, null, false];
    for (let row = begin; row < begin + width && row <= last; row++) {
      const value = tensor.number(row);
      if (!isDrawable(value)) {
        isBroken ||= !(bridges && tensor.isMissing(row));
        continue;
      }
      if (start === null) start = low = high = row;
      if (value < tensor.number(low)) low = row;
      if (value > tensor.number(high)) high = row;
      end = row;
    }
    if (start !== null) {
      const rows = [...new Set([start, low, high, end])].sort((a, b) => a - b);
      x.push(...rows);
      y.push(...rows.map((row) => tensor.number(row)));
    } else if (isBroken) {
      x.push(begin);
      y.push(null);
    }
  }
  return { x, y };
}

/** Return the points with a break on both sides, which a line does not show. */
export function lonePoints({ x, y }) {
  const isLone = (_, at) => y[at] !== null && (y[at - 1] ?? null) === null && (y[at + 1] ?? null) === null;
  return { x: x.filter(isLone), y: y.filter(isLone) };
}
