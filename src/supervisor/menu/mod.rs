//! The menu that the user opens over a running agent, to answer what the box has asked for.
//!
//! It runs in the relay's input thread, and the box's output waits while it is open. It grants a host or a port through the
//! launcher's control socket, just as `ralph-box allow` does. `keys` decides what counts as a key, and `page` draws.

mod keys;
mod page;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use policy::Target;
use project::guard::review::{self, Action};
use project::records::Records;

pub use self::keys::{Key, KeyReader};
pub use self::page::Console;
use self::page::Page;
use super::offers::Offer;
use super::traffic::TrafficLog;
use crate::config::ports::Published;
use crate::resolve::HostCommand;
use crate::state::live::{ControlRequest, Live, Reply};

/// What is known of the menu before the box starts.
pub struct MenuSettings {
    /// The character that opens it, with Ctrl.
    pub key: u8,
    /// The host's program that opens a link.
    pub browser: Option<HostCommand>,
    pub records: Records,
    /// The project's root, and then its git directory.
    pub places: Vec<PathBuf>,
    /// The guarded files in which an agent keeps the user's answers. They are not offered.
    pub private_settings: Vec<PathBuf>,
}

pub struct Menu {
    pub settings: MenuSettings,
    pub launcher: Live,
    pub traffic: Arc<TrafficLog>,
}

#[derive(Clone, PartialEq)]
enum Item {
    Offer(Offer),
    Held(PathBuf),
}

impl Menu {
    /// Returns the text for the terminal's own notification, if there is something new in the menu.
    pub fn notification(&self) -> Option<String> {
        let key = char::from(self.settings.key).to_ascii_uppercase();
        // OSC 9 shows a desktop notification, and the bell serves terminals that lack it.
        self.traffic.offers.take_news().then(|| format!("\x1b]9;ralph-box has a question: press Ctrl-{key}\x1b\\\x07"))
    }

    /// Returns when the user leaves. Returns true if they did so with the menu's own key, which is then for the box.
    pub fn run(&self, console: &mut dyn Console) -> bool {
        // The list changes only after an answer, and new entries go last, so that a box can't slip one under the user's
        // finger.
        let (mut items, mut chosen, mut result, mut is_first_key) = (self.items(), 0, String::new(), true);
        loop {
            chosen = chosen.min(items.len().saturating_sub(1));
            let rows: Vec<String> = items.iter().map(|item| self.describe(item)).collect();
            let answers = items.get(chosen).map_or("Nothing waits for you.", answers);
            Page::list(console.size(), &rows, chosen, answers, &result).show(console);
            match (console.next_key(), items.get(chosen)) {
                (Some(Key::Control(key)), _) if key == self.settings.key => return is_first_key,
                (None | Some(Key::Escape | Key::Plain(b'q') | Key::Control(b'c')), _) => return false,
                (Some(Key::Up | Key::Plain(b'k')), _) => chosen = chosen.saturating_sub(1),
                (Some(Key::Down | Key::Plain(b'j')), _) => chosen += 1,
                (Some(Key::Plain(letter)), Some(item)) => {
                    if let Some(outcome) = self.answer(item, letter, console) {
                        result = outcome.unwrap_or_else(|problem| format!("Not done: {problem}"));
                        let (earlier, now) = (items, self.items());
                        items = now;
                        items.sort_by_key(|item| !earlier.contains(item));
                    }
                }
                _ => {}
            }
            is_first_key = false;
        }
    }

    /// The newest offer comes first.
    fn items(&self) -> Vec<Item> {
        // This has the launcher look for new servers and links.
        let _ = self.launcher.ask(&ControlRequest::Status);
        let held = self.review(&self.settings.places, Action::List).unwrap_or_default();
        let held = held.into_iter().filter(|it| !it.is_private).map(|it| Item::Held(it.path));
        self.traffic.offers.take_news();
        self.traffic.offers.all().into_iter().rev().map(Item::Offer).chain(held).collect()
    }

    fn describe(&self, item: &Item) -> String {
        match item {
            Item::Offer(offer) => offer.to_string(),
            Item::Held(path) => {
                let relative = self.settings.places.first().and_then(|root| path.strip_prefix(root).ok());
                format!("the change to {} is held", relative.unwrap_or(path).display())
            }
        }
    }

    /// Returns `None` if `letter` is no answer to `item`.
    fn answer(&self, item: &Item, letter: u8, console: &mut dyn Console) -> Option<Result<String, String>> {
        let offers = &self.traffic.offers;
        let forget = || offers.remove(|offer| Item::Offer(offer.clone()) == *item);
        Some(match (item, letter) {
            (Item::Offer(Offer::Host { target, .. }), b'a') => self
                .ask(&ControlRequest::Allow(target.rule()))
                .map(|()| format!("Allowed {} for this run", target.rule())),
            (Item::Offer(Offer::Host { target, .. }), b's') => self.save(target),
            (Item::Offer(Offer::Host { target, .. }), b'r') => {
                offers.dismiss(target);
                self.ask(&ControlRequest::Refuse(target.clone())).map(|()| format!("Refused {target}"))
            }
            (Item::Offer(Offer::Host { target, .. }), b'n') => offers
                .never_ask(target)
                .map_err(|error| error.to_string())
                .and_then(|()| self.ask(&ControlRequest::Refuse(target.clone())))
                .map(|()| format!("{} is refused quietly in this project from now on", target.rule())),
            (Item::Offer(Offer::Port(port)), b'p') => self
                .ask(&ControlRequest::Publish(Published { on_host: *port, in_box: *port }))
                .map(|()| format!("The server is at http://localhost:{port}")),
            (Item::Offer(Offer::Link(url)), b'o') => self.open(url).inspect(|_| forget()),
            (Item::Offer(Offer::Link(_)), b'r') => {
                forget();
                Ok("The link was not opened".into())
            }
            (Item::Held(path), b'v') => self.review_held(path, console),
            _ => return None,
        })
    }

    fn ask(&self, request: &ControlRequest) -> Result<(), String> {
        match self.launcher.ask(request).map_err(|cause| cause.to_string())? {
            Reply::Refused(why) => Err(why),
            _ => Ok(()),
        }
    }

    fn save(&self, target: &Target) -> Result<String, String> {
        let run = |binary| Command::new(binary).args(["allow", "--save", "--", &target.rule()]).output();
        let output = sys::own_binary().and_then(run).map_err(|cause| cause.to_string())?;
        let text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        if output.status.success() {
            Ok(text.lines().next().unwrap_or_default().into())
        } else {
            Err(text.trim().replace('\n', "; "))
        }
    }

    fn open(&self, url: &str) -> Result<String, String> {
        let mut command = self.settings.browser.as_ref().ok_or("no browser was found; set BROWSER")?.command();
        command.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a process group of its own, the browser does not end with the terminal's job.
        let mut child =
            std::os::unix::process::CommandExt::process_group(&mut command, 0).spawn().map_err(|it| it.to_string())?;
        let _ = std::thread::Builder::new().spawn(move || child.wait());
        Ok("Opened the link".into())
    }

    fn review(&self, paths: &[PathBuf], action: Action) -> Result<Vec<review::Reviewed>, String> {
        let MenuSettings { records, private_settings, .. } = &self.settings;
        review::review(records, private_settings, paths, action).map_err(|error| error.to_string())
    }

    /// A change can be trusted only on the last page of its diff, and only as it was shown.
    fn review_held(&self, path: &PathBuf, console: &mut dyn Console) -> Result<String, String> {
        let paths = std::slice::from_ref(path);
        let diff: Vec<String> = self.review(paths, Action::Show)?.into_iter().flat_map(|it| it.diff).collect();
        let pages = Page::text(console.size(), &self.describe(&Item::Held(path.clone())), &diff);
        for (number, page) in pages.iter().enumerate() {
            page.show(console);
            match console.next_key() {
                Some(Key::Plain(b' ')) => {}
                Some(Key::Plain(b'd')) => {
                    return self.review(paths, Action::Discard).map(|_| "Discarded the change".into());
                }
                Some(Key::Plain(b't')) if number + 1 == pages.len() => {
                    let is_accepted =
                        self.review(paths, Action::AcceptShown)?.iter().all(|it| it.action != Action::Show);
                    return is_accepted.then(|| "Trusted the change".into()).ok_or("it has changed again".into());
                }
                _ => break,
            }
        }
        Ok(String::new())
    }
}

fn answers(item: &Item) -> &'static str {
    match item {
        Item::Offer(Offer::Host { .. }) => "a allow for this run   s save for the project   r refuse   n never ask",
        Item::Offer(Offer::Port(_)) => "p publish it on this machine's loopback",
        Item::Offer(Offer::Link(_)) => "o open it in your browser   r refuse",
        Item::Held(_) => "v view it, to trust or discard it",
    }
}
