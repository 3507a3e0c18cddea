// Numbers and times as text. What is missing becomes a dash.

const orDash =
  (format) =>
  (value, ...rest) =>
    value === null || value === undefined ? "–" : format(value, ...rest);

export const count = orDash((value) => value.toLocaleString("en"));
export const decimal = orDash((value) => value.toLocaleString("en", { maximumSignificantDigits: 3 }));
export const percent = orDash((share, digits = 1) => `${(100 * share).toFixed(digits)}%`);
export const points = orDash((gain) => `${gain < 0 ? "−" : "+"}${Math.abs(100 * gain).toFixed(1)}`);
export const interval = orDash(([low, high]) => `${(100 * low).toFixed(1)}–${percent(high)}`);
export const duration = orDash((seconds) => (seconds < 1 ? `${decimal(1000 * seconds)} ms` : `${decimal(seconds)} s`));
export const plural = (number, noun, nouns = `${noun}s`) => `${count(number)} ${number === 1 ? noun : nouns}`;

export function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${decimal(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

const UNIT_SECONDS = { year: 31557600, month: 2629800, day: 86400, hour: 3600, minute: 60 };
const relative = new Intl.RelativeTimeFormat("en");

export function ago(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  const [unit, length] = Object.entries(UNIT_SECONDS).find(([, length]) => seconds >= length) ?? [];
  return unit ? relative.format(-Math.floor(seconds / length), unit) : "just now";
}
