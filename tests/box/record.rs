use crate::support::*;

pub const TESTS: &[Group] = &[];
