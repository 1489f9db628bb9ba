//! Starts init before the configuration has been read, on the guess that the box will have full isolation and no
//! resource limits. Making the namespaces is the slowest part of a launch, and this lets it begin sooner.

use project::guard::Watcher;
use sandbox::{EarlyInit, Launch, Notifications, ResourceLimits};

use crate::resolve::RunRequest;
use crate::supervisor::Terminal;

/// Init, and the two things that it was told of at its start.
pub struct HeadStart {
    pub(super) watcher: Watcher,
    pub(super) terminal: Option<Terminal>,
    pub(super) init: Option<Result<EarlyInit, sandbox::Error>>,
}

impl HeadStart {
    /// The job that takes the result must have the same `request`.
    pub fn begin(request: &RunRequest) -> Self {
        let (watcher, terminal) = (Watcher::new(), Terminal::find());
        let init = launch(request, &watcher, terminal.as_ref(), &ResourceLimits::default()).start_init();
        Self { watcher, terminal, init: Some(init) }
    }

    /// For a launch that has had none.
    pub(super) fn none() -> Self {
        Self { watcher: Watcher::new(), terminal: Terminal::find(), init: None }
    }

    /// Ends the init, because the guess was wrong.
    pub(super) fn discard_init(&mut self) {
        self.init.take().into_iter().flatten().for_each(EarlyInit::kill);
    }
}

pub(super) fn launch<'a>(
    request: &RunRequest,
    watcher: &'a Watcher,
    terminal: Option<&'a Terminal>,
    resource_limits: &'a ResourceLimits,
) -> Launch<'a> {
    let notifications = Notifications { for_guards: !request.is_srt, for_trace: request.trace };
    let (pty, slow_to_close) = (terminal.map(Terminal::spec), watcher.fd());
    Launch { notifications, pty, slow_to_close, resource_limits, early_init: None }
}
