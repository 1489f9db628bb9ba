// Node 22 warns at each start that NODE_USE_ENV_PROXY is experimental. This drops that one warning.
// The flag --disable-warning would do the same, but Node 18 refuses to start with it.
const emit = process.emit;
process.emit = function (event, warning) {
  return event === "warning" && warning && warning.code === "UNDICI-EHPA" ? true : emit.apply(this, arguments);
};
