//! The layers that both Linux backends put on the command.

pub mod privileges;
pub mod ruleset;
pub mod seccomp;
