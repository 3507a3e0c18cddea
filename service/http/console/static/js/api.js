// Calls to the server. Paths are relative, so the console also works under a proxy's prefix.

const TOKEN = "cnnreg-token";

/** Keep the token for this tab only. */
export function setToken(token) {
  sessionStorage.setItem(TOKEN, token);
}

export function hasToken() {
  return TOKEN in sessionStorage;
}

async function request(path, options = {}) {
  const headers = hasToken() ? { authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server can't be reached. Check that it is still running.");
  });
  if (response.ok) return response.json();
  const failure = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  throw Object.assign(new Error(failure.error), { status: response.status });
}

function post(path, file, query) {
  // Without its type, a file can't be taken for a form.
  return request(`${path}?${new URLSearchParams(query)}`, { method: "POST", body: file.slice() });
}

const escape = encodeURIComponent;

export const server = () => request("console/api/server");
export const live = () => request("console/api/live");
export const models = () => request("console/api/models");
export const model = (name) => request(`console/api/models/${escape(name)}`);
export const version = (reference) => request(`console/api/versions/${escape(reference)}`);
export const describe = (reference) => request(`v1/models/${escape(reference)}`);
export const views = (reference, file, tta) => post(`console/api/versions/${escape(reference)}/views`, file, { tta });

/** One file's record from "classify", "locate" or "score-map". A bad image throws. */
export async function run(call, reference, file, query = {}) {
  const [record] = (await post(`v1/models/${escape(reference)}/${call}`, file, query)).results;
  if (record.error) throw new Error(record.error);
  return record;
}
