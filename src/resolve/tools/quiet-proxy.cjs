// Node 22 warns at each start that NODE_USE_ENV_PROXY is experimental. This drops that one warning.
// The flag --disable-warning would do the same, but Node 18 refuses to start with it.
const emit = process.emit;
process.emit = function (event, warning) {
  return event === "warning" && warning && warning.code === "UNDICI-EHPA" ? true : emit.apply(this, arguments);
};

// A worker thread warns before it loads this file. It prints through its parent, so the warning is dropped there.
process.on("worker", ({ stderr }) => {
  const push = stderr.push;
  stderr.push = (chunk, ...rest) => push.call(stderr, String(chunk).includes("[UNDICI-EHPA]") ? "" : chunk, ...rest);
});
