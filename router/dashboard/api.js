// Calls to the router. Paths are relative, so the page also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Throws a Refusal, or a TypeError if the router cannot be reached.
export async function call(path, key, options = {}) {
  const utf8 = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const headers = key ? { Authorization: `Bearer ${utf8}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? response.statusText, response.status);
}

export async function admin(path, options) {
  return (await call(`admin/${path}`, sessionStorage.getItem("adminKey"), options)).json();
}
