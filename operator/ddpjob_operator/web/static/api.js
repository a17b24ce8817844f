// Requests to `ddpjob ui`, with the token from the address that it has printed.

const address = new URL(location.href);
if (address.searchParams.has("token")) {
  localStorage.setItem("token", address.searchParams.get("token"));
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

// Throws an Error whose message is for the user.
export async function request(path, options = {}) {
  let response;
  try {
    response = await fetch(path, { ...options, headers: { "X-Token": localStorage.getItem("token") ?? "" } });
  } catch {
    throw new Error("`ddpjob ui` does not answer. Check that it still runs");
  }
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export function download(path) {
  const link = document.createElement("a");
  link.href = `${path}?${new URLSearchParams({ token: localStorage.getItem("token") })}`;
  link.download = "";
  link.click();
}

// Runs `work` until `signal` aborts. A slow answer lengthens the pause, and a hidden tab asks for nothing.
export async function repeat(work, seconds, signal) {
  while (!signal.aborted) {
    const started = performance.now();
    await work();
    await pause(Math.max(1000 * seconds, Math.min(10_000, 5 * (performance.now() - started))));
    while (document.hidden) await pause(250);
  }
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
