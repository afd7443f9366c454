// Format numbers, sizes and shapes as text.

export const count = (number) => number.toLocaleString("en-US");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Format a size in bytes. One that depends on symbols is a string that holds its expression. */
export function bytes(size) {
  if (typeof size === "string") return `${size} bytes`;
  if (size < 1024) return `${size} B`;
  const power = Math.min(Math.floor(Math.log2(size) / 10), 6);
  const scaled = size / 1024 ** power;
  return `${scaled.toFixed(scaled < 100 ? 1 : 0)} ${"KMGTPE"[power - 1]}iB`;
}

export function duration(milliseconds) {
  const [scale, unit] = milliseconds < 1 ? [1000, "µs"] : milliseconds < 1000 ? [1, "ms"] : [0.001, "s"];
  return `${Number((milliseconds * scale).toPrecision(3))} ${unit}`;
}

export function tensorType({ dtype, shape, masked }) {
  return `${masked ? "masked " : ""}${dtype}[${shape.join(", ")}]`;
}

export function shortened(text, maxLength) {
  const characters = [...text.slice(0, 2 * maxLength + 1)];
  return characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : text;
}
