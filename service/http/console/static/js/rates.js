// Rates and quantiles from the server's running counts.

/** A histogram's [upper bound, count in that bucket], less an earlier one's counts. */
export function buckets(histogram, earlier = {}) {
  const totals = Object.entries(histogram)
    .map(([bound, total]) => [bound === "+Inf" ? Infinity : Number(bound), total - (earlier[bound] ?? 0)])
    .sort(([a], [b]) => a - b);
  return totals.map(([bound, total], place) => [bound, total - (totals[place - 1]?.[1] ?? 0)]);
}

/** Estimated as Prometheus does, as if each bucket's values were spread evenly. */
function quantile(counts, share) {
  let [lower, rank] = [0, share * counts.reduce((sum, [, number]) => sum + number, 0)];
  for (const [upper, number] of rank > 0 ? counts : []) {
    if (rank <= number) return upper < Infinity ? lower + ((upper - lower) * rank) / number : lower;
    [lower, rank] = [upper, rank - number];
  }
  return null;
}

/** What happened between two samples. Rates are for a second, and null if no time has passed. */
export function between(earlier, later) {
  const seconds = later.seconds - earlier.seconds;
  const rate = (total) => (seconds > 0 ? (total(later) - total(earlier)) / seconds : null);
  const [answered, refused] = [({ calls }) => calls.OK ?? 0, ({ calls }) => calls.RESOURCE_EXHAUSTED ?? 0];
  const ended = ({ calls }) => Object.values(calls).reduce((sum, number) => sum + number, 0);
  const latencies = buckets(later.call_seconds, earlier.call_seconds);
  return {
    answered: rate(answered),
    refused: rate(refused),
    failed: rate((sample) => ended(sample) - answered(sample) - refused(sample)),
    images: rate(({ images }) => images),
    median: quantile(latencies, 0.5),
    slow: quantile(latencies, 0.95),
  };
}
