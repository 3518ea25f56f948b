// Calls to the router. Paths are relative, so the page also works under a proxy's prefix.

// `status` is undefined if no answer came.
export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Throws a Failure.
export async function call(path, key, options = {}) {
  const utf8 = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const headers = key ? { Authorization: `Bearer ${utf8}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(noAnswer);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Failure(body?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

// Replaces the browser's own words, such as "Failed to fetch".
export function noAnswer() {
  throw new Failure("The router does not answer.");
}

export async function admin(path, options) {
  const response = await call(`admin/${path}`, sessionStorage.getItem("adminKey"), options);
  return response.json().catch(noAnswer);
}
