//! `ralph-box srt`, and the binary when it is called `srt`.

use std::ffi::OsString;

use crate::backend::Ending;

pub fn run(_words: &[OsString]) -> Ending {
    crate::report::print("`srt` is not built yet");
    Ending::Exited(125)
}
