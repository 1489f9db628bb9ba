//! `ralph-box ps --watch`: a full-screen table of the runs, above the latest output of the chosen worker.

use std::io::{self, IsTerminal};
use std::time::Duration;

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, List, ListState, Paragraph, Wrap};
use ratatui::{DefaultTerminal, Frame};
use sys::Signals;

use super::{LOOP_COLUMNS, Run, ask_all, loop_rows, short_name};
use crate::cli::Error;
use crate::report::{self, printable};
use crate::state::State;

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

struct Entry {
    /// Identifies the row from one refresh to the next.
    key: (String, String),
    cells: [String; 7],
    heading: String,
    output: Vec<String>,
}

pub fn run(state: &State) -> Result<(), Error> {
    if !io::stdout().is_terminal() {
        return Err(Error::Flags("--watch needs a terminal; for a script, use ps --json".into()));
    }
    // Signals are caught so that the terminal is restored after them too.
    let shown =
        Signals::catch([SIGHUP, SIGINT, SIGTERM]).and_then(|signals| show(state, &mut ratatui::try_init()?, &signals));
    let restored = ratatui::try_restore();
    shown.and(restored).map_err(|cause| Error::Io { step: "use the terminal".into(), cause, fix: "use plain ps" })
}

fn show(state: &State, terminal: &mut DefaultTerminal, signals: &Signals) -> io::Result<()> {
    let (mut list, mut chosen) = (ListState::default(), None);
    while signals.next().is_none() {
        let entries: Vec<Entry> = ask_all(state).iter().flat_map(entries).collect();
        // Stay with the same worker as others come and go.
        let same = entries.iter().position(|entry| Some(&entry.key) == chosen.as_ref());
        let first = || entries.iter().position(|entry| !entry.output.is_empty());
        let last = entries.len().saturating_sub(1);
        let mut at = same.or(list.selected().filter(|_| chosen.is_some())).or_else(first).unwrap_or(0).min(last);
        list.select(Some(at));
        terminal.draw(|frame| draw(frame, &entries, &mut list))?;
        let mut timeout = REFRESH_INTERVAL;
        while event::poll(std::mem::take(&mut timeout))? {
            let Some(key) = event::read()?.as_key_press_event() else { continue };
            match key.code {
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Up | KeyCode::Char('k') => at = at.saturating_sub(1),
                KeyCode::Down | KeyCode::Char('j') => at = last.min(at + 1),
                _ => continue,
            }
            chosen = entries.get(at).map(|entry| entry.key.clone());
        }
    }
    Ok(())
}

fn entries((live, status): &Run) -> Vec<Entry> {
    let heading = status.as_ref().map_or(live.run.clone(), |status| format!("{} in {}", live.run, status.project));
    let entry = |cells: [String; 7], heading, output| Entry {
        key: (live.run.clone(), cells[0].clone()),
        cells,
        heading,
        output,
    };
    let Some(looping) = status.as_ref().and_then(|status| status.looping.as_ref()) else {
        let (state, command) = status.as_ref().map_or(("suspended", ""), |status| ("no loop", &status.command));
        return vec![entry(
            [short_name(&live.run), "-", "-", "-", "-", state, command].map(String::from),
            heading,
            Vec::new(),
        )];
    };
    let rows = loop_rows(&live.run, looping).into_iter().map(|(cells, worker)| {
        let task = worker.and_then(|worker| Some(format!("{}: {}", worker.task.as_ref()?, worker.title.as_ref()?)));
        entry(cells, task.unwrap_or(heading.clone()), worker.map(|worker| worker.output.clone()).unwrap_or_default())
    });
    rows.collect()
}

fn draw(frame: &mut Frame<'_>, entries: &[Entry], list: &mut ListState) {
    let rows = u16::try_from(entries.len()).unwrap_or(u16::MAX).clamp(1, (frame.area().height / 2).max(1));
    let heights = [Constraint::Length(1), Constraint::Length(rows), Constraint::Fill(1), Constraint::Length(1)];
    let [head, table, output, keys] = Layout::vertical(heights).areas(frame.area());
    let cells = [LOOP_COLUMNS.map(String::from)].into_iter().chain(entries.iter().map(|entry| entry.cells.clone()));
    let mut lines = report::align(&Vec::from_iter(cells)).into_iter().map(|line| printable(&line));
    frame.render_widget(Line::from(lines.next().unwrap_or_default()).bold(), head);
    frame.render_stateful_widget(List::new(lines).highlight_style(Style::new().reversed()), table, list);
    frame.render_widget(Line::from("Up, Down: choose a worker    q: quit, and leave the loops running").dim(), keys);
    let Some(entry) = list.selected().and_then(|at| entries.get(at)) else {
        return frame.render_widget("No box is running", table);
    };
    let block = Block::new().borders(Borders::TOP).title(printable(&entry.heading) + " ");
    let text: Vec<Line<'_>> = entry.output.iter().map(|line| printable(&line.replace('\t', "    ")).into()).collect();
    let paragraph = Paragraph::new(text).wrap(Wrap { trim: false });
    let hidden = paragraph.line_count(output.width).saturating_sub(block.inner(output).height.into());
    frame.render_widget(paragraph.scroll((hidden.try_into().unwrap_or(u16::MAX), 0)).block(block), output);
}
