// Caches the result of a request, and repeats the request when its parameters or the log change.

import { notifyListeners } from "./store.js";
import { isWithin } from "./time.js";

const RETRY_INTERVAL_MS = 1000;

export class Query {
  data = null; // the last successful result
  #dataKey = null;
  #request = null; // the latest request: { key, version, finishedMs?, hasFailed? }
  #fetchData;
  #minIntervalMs;

  // `fetchData(parameters)` returns a promise of the data. A new version is fetched at most every `minIntervalMs`.
  constructor(fetchData, minIntervalMs = 0) {
    this.#fetchData = fetchData;
    this.#minIntervalMs = minIntervalMs;
  }

  // Whether `data` belongs to the latest parameters.
  get isCurrent() {
    return this.#dataKey === this.#request?.key;
  }

  get hasFailed() {
    return Boolean(this.#request?.hasFailed);
  }

  // Starts a request if `parameters` or `version` have changed. Without a `version`, discards the data.
  update(parameters, version) {
    const key = JSON.stringify(parameters);
    if (version === undefined) {
      this.data = this.#dataKey = this.#request = null;
    } else if (key !== this.#request?.key || this.#isRefreshDue(version)) {
      this.#request = { key, version, hasFailed: key === this.#request?.key && this.hasFailed };
      this.#runRequest(this.#request, parameters);
    }
  }

  #isRefreshDue(version) {
    const { finishedMs, hasFailed } = this.#request;
    if (finishedMs === undefined) return false;
    if (hasFailed) return !isWithin(finishedMs, RETRY_INTERVAL_MS);
    return version !== this.#request.version && !isWithin(finishedMs, this.#minIntervalMs);
  }

  async #runRequest(request, parameters) {
    const data = await this.#fetchData(parameters).catch(() => null);
    Object.assign(request, { finishedMs: Date.now(), hasFailed: !data });
    if (request !== this.#request) return;
    if (data) {
      this.data = data;
      this.#dataKey = request.key;
    }
    notifyListeners();
  }
}
