//! The layers that both Linux backends put on the command.

pub mod caller;
pub mod handover;
pub mod privileges;
pub mod ruleset;
pub mod seccomp;
pub mod trace;
