//! A worker's connection to the coordinator.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use sys::{Channel, Signals};

use crate::agent_loop::budget::Stop;
use crate::agent_loop::messages::{self, Activity, Order, Permit, Report};
use crate::agent_loop::wait::{self, Watched, readable};

pub struct Link {
    channel: Channel,
    signals: Signals,
    /// The latest one. It may be an earlier box's.
    pub permit: Permit,
    has_new_permit: bool,
    pub must_end_turn: bool,
    /// Why the worker has to end, once the coordinator or a signal has said so.
    pub stop: Option<Stop>,
}

impl Link {
    pub fn new(channel: Channel) -> io::Result<Self> {
        let signals = wait::catch_interruptions()?;
        Ok(Self {
            channel,
            signals,
            permit: Permit::default(),
            has_new_permit: false,
            must_end_turn: false,
            stop: None,
        })
    }

    pub fn send(&self, report: &Report) {
        messages::send(&self.channel, report).unwrap_or_else(|_| exit_with_the_loop());
    }

    /// Waits until the worker may go on with `activity`.
    pub fn ask(&mut self, activity: Activity) -> Result<(), Stop> {
        self.ask_after(activity, Duration::ZERO)
    }

    pub fn ask_after(&mut self, activity: Activity, delay: Duration) -> Result<(), Stop> {
        self.send(&Report::Ask(activity, delay));
        while self.stop.is_none() && !std::mem::take(&mut self.has_new_permit) {
            self.wait(&[], None)?;
        }
        self.must_end_turn = false;
        self.stop.clone().map_or(Ok(()), Err)
    }

    /// Polls once, and returns for each of `watched` whether it is ready. It also takes signals and orders.
    pub fn wait(&mut self, watched: &[Watched<'_>], timeout: Option<Duration>) -> io::Result<Vec<bool>> {
        let all = [watched, &[readable(self.signals.as_fd()), readable(self.channel.as_fd())]].concat();
        let ready = wait::ready(&all, timeout)?;
        if ready.last() == Some(&true) {
            match messages::receive(&self.channel).unwrap_or_else(|_| exit_with_the_loop()) {
                Order::Go(permit) => (self.permit, self.has_new_permit) = (permit, true),
                Order::EndTurn => self.must_end_turn = true,
                Order::Stop(stop) => _ = self.stop.get_or_insert(stop),
            }
        }
        while self.signals.next().is_some() {
            self.stop.get_or_insert_with(|| Stop::interrupted("it was interrupted"));
        }
        Ok(ready)
    }
}

/// The coordinator has been killed. The worker's box ends when the worker does.
fn exit_with_the_loop() -> ! {
    std::process::exit(130)
}
