// The client of the service's HTTP API.

import { advanceToken, getToken } from "./token.js";

const DEFAULT_TIMEOUT_MS = 3000;

// Sends a request and returns the response. Parameters of `query` whose value is undefined are omitted.
// Throws on a network error, a timeout or an error response. For an error response, the error has `status` and `body`.
export async function sendRequest(path, options = {}) {
  const { method = "GET", query = {}, json, timeoutMs = DEFAULT_TIMEOUT_MS } = options;
  const queryString = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value !== undefined)));
  const headers = {};
  const token = getToken();
  if (token) headers.Authorization = `Bearer ${token}`;
  if (json) headers["Content-Type"] = "application/json";
  const response = await fetch(queryString ? `${path}?${queryString}` : path, {
    method,
    headers,
    body: json && JSON.stringify(json),
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (response.status === 401 && advanceToken(token)) return sendRequest(path, options);
  throw Object.assign(new Error(response.statusText), { status: response.status, body });
}

export async function fetchJson(path, options) {
  const response = await sendRequest(path, options);
  return response.json();
}
