// Stores the bearer token, and reads it from the URL fragment, which the browser never sends to a server.

const STORAGE_KEY = "thz-token";
const TOKEN_PATTERN = /^[!-~]+$/;
const BROWSER_ESCAPE_PATTERN = /(%22|%3C|%3E|%60)/; // a browser percent-encodes ", <, > and ` in a fragment
const MAX_CANDIDATES = 64;

let remainingCandidates = [];

export const getToken = () => localStorage.getItem(STORAGE_KEY);

// Stores `token`. The `fallbacks` are tried in order if the service rejects it.
export function storeToken(token, fallbacks = []) {
  localStorage.setItem(STORAGE_KEY, token);
  remainingCandidates = fallbacks;
}

// Returns whether there is another token to try after the service rejected `rejectedToken`.
export function advanceToken(rejectedToken) {
  if (getToken() !== rejectedToken) return true;
  const [token, ...fallbacks] = remainingCandidates;
  if (token) storeToken(token, fallbacks);
  return Boolean(token);
}

// Moves the token of a URL that ends in `#token=TOKEN` to the storage.
export function consumeFragmentToken() {
  const encodedToken = location.hash.match(/^#token=(.+)/)?.[1];
  if (!encodedToken) return;
  const [token, ...fallbacks] = listTokenCandidates(encodedToken);
  if (token) storeToken(token, fallbacks);
  history.replaceState(null, "", location.pathname);
}

// Returns the tokens that `encodedToken` can stand for, the most likely first. A token may contain "%", so each escape
// sequence is either literal text, or was added by the browser or by the program that built the URL.
function listTokenCandidates(encodedToken) {
  let candidates = [""];
  for (const [index, part] of encodedToken.split(BROWSER_ESCAPE_PATTERN).entries()) {
    const readings = index % 2 ? [decodeURIComponent(part), part] : [part];
    candidates = candidates.flatMap((prefix) => readings.map((reading) => prefix + reading)).slice(0, MAX_CANDIDATES);
  }
  const decodedToken = encodedToken.replace(/%[2-7][0-9a-f]/gi, (sequence) => decodeURIComponent(sequence));
  const uniqueCandidates = new Set([candidates[0], encodedToken, decodedToken, ...candidates]);
  return [...uniqueCandidates].filter((token) => TOKEN_PATTERN.test(token));
}
