//! Reads the settings of other sandboxes.
