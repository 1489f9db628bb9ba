//! The end of a traced run.
