//! Parses an agent's standard output, to find what to show the user, its answer, what it spent and why it failed.
//!
//! Most agents print one JSON event per line, each agent in its own format. Only error events are searched for a rate
//! limit or a failed login, because the model's text or a tool's output may mention either without meaning it.

use proxy::usage::ApiError;
use sandbox::ExitStatus;
use serde_json::Value;

use super::lines::Tail;
use crate::config::agent::Output;

/// After this many retries that got status 401, the login counts as failed. One may only mean that a token has expired.
const MAX_LOGIN_RETRIES: u64 = 3;
/// Phrases that identify a rate limit in an error event that has no HTTP status.
const RATE_LIMIT_PHRASES: [&str; 6] =
    ["status: 429", "too many requests", "usage limit", "rate limit", "daily quota", "resource_exhausted"];
/// Phrases that identify a failed login in such an event.
const LOGIN_PHRASES: [&str; 4] = ["401 unauthorized", "api key not valid", "not logged in", "could not be refreshed"];
/// Phrases that identify an outage in such an event.
const OUTAGE_PHRASES: [&str; 4] = ["overloaded", "high demand", "service unavailable", "internal server error"];
/// gemini's exit status when it can't log in, for example after a refused token refresh. It prints no event for that.
const GEMINI_LOGIN_STATUS: u8 = 41;
/// The starts of aider's own status lines. They follow the model's answer, and are not part of it.
const AIDER_STATUS_LINES: [&str; 5] = ["Tokens: ", "Cost: ", "Applied edit to ", "Commit ", "Summarization failed"];

/// What is known so far about one run of the agent, from the prompt to its final answer.
#[derive(Default)]
pub struct Turn {
    /// The agent's last message, without any output of tools.
    pub answer: Tail,
    /// Whether its events say that the turn is over.
    pub is_over: bool,
    pub error: Option<String>,
    pub api_error: Option<ApiError>,
    pub cost: Option<f64>,
    pub tokens: u64,
    /// Whether the agent has printed a JSON event. From then on, lines of plain text don't count as its answer.
    pub has_events: bool,
    /// When the rate limit resets, in seconds since 1970.
    resets_at: Option<u64>,
    /// gemini streams its text in fragments. This holds an unfinished line until it can be shown.
    partial_line: String,
}

impl Turn {
    /// Parses one line of output, or a piece of an overlong one. Returns the text to show the user, if any.
    pub fn read(&mut self, format: Output, line: &str, is_whole: bool) -> Option<String> {
        let parse_event = match format {
            Output::Claude => Self::claude,
            Output::Codex => Self::codex,
            Output::Gemini => Self::gemini,
            Output::Opencode => Self::opencode,
            Output::Aider if AIDER_STATUS_LINES.iter().any(|start| line.starts_with(start)) => return self.aider(line),
            Output::Aider | Output::Text => return self.plain_line(line, is_whole),
        };
        match serde_json::from_str::<Value>(line).ok().filter(|event| is_whole && event["type"].is_string()) {
            Some(event) => {
                if !std::mem::replace(&mut self.has_events, true) {
                    self.answer = Tail::default();
                }
                parse_event(self, &event).filter(|shown| !shown.trim().is_empty())
            }
            None if self.has_events => is_whole.then(|| line.into()),
            None => self.plain_line(line, is_whole),
        }
    }

    /// Takes the agent's exit status into account, after its last line.
    pub fn end(&mut self, format: Output, status: ExitStatus) {
        if format == Output::Gemini && matches!(status, ExitStatus::Exited(GEMINI_LOGIN_STATUS)) {
            self.error.get_or_insert_with(|| format!("exit status {GEMINI_LOGIN_STATUS}"));
            self.api_error = Some(ApiError::Login);
        }
    }

    fn plain_line(&mut self, line: &str, is_whole: bool) -> Option<String> {
        self.answer.push(line);
        // The suffix keeps a piece of an overlong line from being taken for the marker.
        self.answer.push(if is_whole { "\n" } else { " (cut)\n" });
        Some(line.into())
    }

    fn aider(&mut self, line: &str) -> Option<String> {
        let session = line.strip_suffix(" session.").and_then(|line| line.rsplit_once('$')?.1.parse::<f64>().ok());
        self.set_total_cost(&session.into());
        Some(line.into())
    }

    fn claude(&mut self, event: &Value) -> Option<String> {
        match (text(&event["type"]), text(&event["subtype"])) {
            ("assistant", _) => {
                match text(&event["error"]) {
                    "authentication_failed" => self.api_error = Some(ApiError::Login),
                    "billing_error" => self.api_error = Some(ApiError::NoCredit),
                    _ => {}
                }
                let describe = |block: &Value| match text(&block["type"]) {
                    "text" => Some(text(&block["text"]).to_owned()),
                    "tool_use" => Some(describe_tool_call(text(&block["name"]), &block["input"])),
                    _ => None,
                };
                let blocks = event["message"]["content"].as_array()?;
                // A background task can make claude continue after it has reported a result.
                self.is_over = false;
                Some(blocks.iter().filter_map(describe).collect::<Vec<_>>().join("\n"))
            }
            ("rate_limit_event", _) => {
                let limit = &event["rate_limit_info"];
                if limit["status"] == "rejected" {
                    self.resets_at = limit["resetsAt"].as_u64();
                    self.api_error = Some(ApiError::Limit { until: self.resets_at });
                }
                None
            }
            ("system", "api_retry") => {
                if event["error_status"] == 401 && event["attempt"].as_u64() >= Some(MAX_LOGIN_RETRIES) {
                    (self.is_over, self.error, self.api_error) =
                        (true, Some("status 401".into()), Some(ApiError::Login));
                }
                Some(format!("(asking the model again: {})", text(&event["error"])))
            }
            ("result", subtype) => {
                self.set_total_cost(&event["total_cost_usd"]);
                let counts =
                    ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
                counts.iter().for_each(|name| self.add_tokens(&event["usage"][name]));
                self.is_over = true;
                if event["is_error"] != true && !subtype.starts_with("error") {
                    (self.error, self.api_error) = (None, None);
                    // The same text was already shown as the last assistant message.
                    self.set_answer(text(&event["result"]));
                    return None;
                }
                self.error = Some(event["result"].as_str().unwrap_or(subtype).into());
                self.api_error = match (event["api_error_status"].as_u64(), text(&event["api_error"])) {
                    (Some(429), _) | (_, "usage_limit_reached") => Some(ApiError::Limit { until: self.resets_at }),
                    (_, "no_credential") => Some(ApiError::Login),
                    (status, _) => status.and_then(ApiError::of_status).or(self.api_error),
                };
                None
            }
            _ => None,
        }
    }

    fn codex(&mut self, event: &Value) -> Option<String> {
        let item = &event["item"];
        match (text(&event["type"]), text(&item["type"])) {
            ("item.completed", "agent_message") => self.set_answer(text(&item["text"])),
            ("item.started", "command_execution") => Some(describe_tool_call("shell", item)),
            ("item.completed", "file_change") => Some(describe_tool_call("edit", &item["changes"][0])),
            ("turn.completed", _) => {
                ["input_tokens", "output_tokens"].iter().for_each(|name| self.add_tokens(&event["usage"][name]));
                self.is_over = true;
                None
            }
            ("turn.failed", _) => self.fail(text(&event["error"]["message"]), None),
            _ => None,
        }
    }

    fn gemini(&mut self, event: &Value) -> Option<String> {
        let kind = text(&event["type"]);
        if kind == "message" && event["role"] == "assistant" {
            let piece = text(&event["content"]);
            self.answer.push(piece);
            self.partial_line.push_str(piece);
            let whole = self
                .partial_line
                .rfind('\n')
                .or((self.partial_line.len() > 1 << 16).then_some(self.partial_line.len()))?;
            let rest = self.partial_line.split_off(whole);
            return Some(std::mem::replace(&mut self.partial_line, rest.trim_start_matches('\n').into()));
        }
        let shown = match kind {
            "tool_use" => {
                self.answer = Tail::default();
                Some(describe_tool_call(text(&event["tool_name"]), &event["parameters"]))
            }
            "result" => {
                self.add_tokens(&event["stats"]["total_tokens"]);
                self.is_over = true;
                (event["status"] != "success").then(|| self.fail(text(&event["error"]["message"]), None)).flatten()
            }
            _ => None,
        };
        let partial_line = Some(std::mem::take(&mut self.partial_line)).filter(|text| !text.is_empty());
        Some(partial_line.into_iter().chain(shown).collect::<Vec<_>>().join("\n"))
    }

    fn opencode(&mut self, event: &Value) -> Option<String> {
        let part = &event["part"];
        match text(&event["type"]) {
            "step_start" => self.is_over = false,
            "text" => return self.set_answer(text(&part["text"])),
            "tool_use" => return Some(describe_tool_call(text(&part["tool"]), &part["state"]["input"])),
            "step_finish" => {
                self.cost = self.cost.into_iter().chain(parse_cost(&part["cost"])).reduce(|sum, cost| sum + cost);
                self.add_tokens(&part["tokens"]["total"]);
                self.is_over = part["reason"] == "stop";
            }
            "error" => {
                let data = &event["error"]["data"];
                return self.fail(text(&data["message"]), data["statusCode"].as_u64());
            }
            _ => {}
        }
        None
    }

    /// Replaces the answer with a newer message, and returns that message to be shown.
    fn set_answer(&mut self, answer: &str) -> Option<String> {
        self.answer = Tail::default();
        self.answer.push(answer);
        Some(answer.into())
    }

    /// Records a cost that is a running total. A later, lower total does not reduce it.
    fn set_total_cost(&mut self, dollars: &Value) {
        self.cost = self.cost.into_iter().chain(parse_cost(dollars)).reduce(f64::max);
    }

    fn add_tokens(&mut self, tokens: &Value) {
        self.tokens = self.tokens.saturating_add(tokens.as_u64().unwrap_or(0));
    }

    /// Ends the turn with an error, which is classified by its HTTP status or, if it has none, by its text.
    fn fail(&mut self, message: &str, status: Option<u64>) -> Option<String> {
        let lower = message.to_lowercase();
        let has = |words: &[&str]| status.is_none() && words.iter().any(|word| lower.contains(word));
        self.api_error = match status.and_then(ApiError::of_status) {
            _ if ApiError::is_about_credit(message) => Some(ApiError::NoCredit),
            _ if has(&LOGIN_PHRASES) => Some(ApiError::Login),
            _ if has(&RATE_LIMIT_PHRASES) => Some(ApiError::Limit { until: None }),
            _ if has(&OUTAGE_PHRASES) => Some(ApiError::Outage),
            by_status => by_status,
        };
        (self.is_over, self.error) = (true, Some(message.into()));
        Some(message.into())
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Reads a cost in dollars. A box can print anything, so a negative or absurdly large one is ignored.
fn parse_cost(value: &Value) -> Option<f64> {
    value.as_f64().filter(|parse_cost| (0.0..1e9).contains(parse_cost))
}

/// Describes a tool call in one line: the tool's name and its main argument.
fn describe_tool_call(tool: &str, input: &Value) -> String {
    let keys = ["command", "file_path", "filePath", "path", "pattern", "url", "query", "description"];
    let subject = keys.iter().find_map(|key| input[key].as_str()).unwrap_or_default();
    let line: String = subject.lines().next().unwrap_or_default().chars().take(160).collect();
    format!("> {tool} {line}{}", if line.len() < subject.trim_end().len() { " ..." } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(format: Output, lines: &str) -> (Turn, String) {
        let mut turn = Turn::default();
        let shown: Vec<String> = lines.lines().filter_map(|line| turn.read(format, line.trim(), true)).collect();
        (turn, shown.join("|"))
    }

    #[test]
    fn an_answer_that_comes_in_pieces_is_joined_and_starts_after_the_last_call() {
        let (turn, shown) = read(
            Output::Gemini,
            r#"{"type":"message","role":"user","content":"say DONE"}
            {"type":"message","role":"assistant","content":"Looking"}
            {"type":"tool_use","tool_name":"shell","parameters":{"command":"ls\nls"}}
            {"type":"message","role":"assistant","content":"Fine.\nDO"}
            {"type":"message","role":"assistant","content":"NE"}
            {"type":"result","status":"success","stats":{"total_tokens":7}}"#,
        );
        assert_eq!((turn.answer.text(), turn.tokens, turn.is_over), ("Fine.\nDONE", 7, true));
        assert_eq!(shown, "Looking\n> shell ls ...|Fine.|DONE");
    }

    #[test]
    fn only_an_error_event_is_a_limit_or_a_failed_login() {
        let limit = Some(ApiError::Limit { until: None });
        for (format, line, expected) in [
            (Output::Codex, r#"{"type":"turn.failed","error":{"message":"You’ve hit your usage limit."}}"#, limit),
            (Output::Codex, r#"{"type":"turn.failed","error":{"message":"401 Unauthorized"}}"#, Some(ApiError::Login)),
            (Output::Codex, r#"{"type":"item.completed","item":{"type":"agent_message","text":"rate limit"}}"#, None),
            (Output::Opencode, r#"{"type":"error","error":{"data":{"statusCode":429}}}"#, limit),
            (Output::Opencode, r#"{"type":"error","error":{"data":{"statusCode":400,"message":"rate limit"}}}"#, None),
            (Output::Opencode, r#"{"type":"error","error":{"data":{"statusCode":503}}}"#, Some(ApiError::Outage)),
            (
                Output::Codex,
                r#"{"type":"turn.failed","error":{"message":"You are out of credits."}}"#,
                Some(ApiError::NoCredit),
            ),
            (Output::Claude, r#"{"type":"result","is_error":true,"api_error_status":529}"#, Some(ApiError::Outage)),
            (Output::Claude, r#"{"type":"result","subtype":"success","is_error":true,"api_error_status":429}"#, limit),
            (Output::Claude, r#"{"type":"result","is_error":false,"result":"status: 429, rate limit"}"#, None),
            (Output::Text, r#"{"type":"result","is_error":true,"api_error_status":429}"#, None),
        ] {
            assert_eq!(read(format, line).0.api_error, expected, "{line}");
        }
    }

    #[test]
    fn no_report_lowers_a_cost() {
        let steps = [1.5, -9.0, 0.5].map(|cost| format!(r#"{{"type":"step_finish","part":{{"cost":{cost}}}}}"#));
        assert_eq!(read(Output::Opencode, &steps.join("\n")).0.cost, Some(2.0));
        let results = [2, 1].map(|cost| format!(r#"{{"type":"result","total_cost_usd":{cost}}}"#));
        assert_eq!(read(Output::Claude, &results.join("\n")).0.cost, Some(2.0));
        let (turn, _) = read(Output::Aider, "DONE\nTokens: 2k sent, 25 received. Cost: $0.01 message, $0.03 session.");
        assert_eq!((turn.cost, turn.answer.text()), (Some(0.03), "DONE\n"));
    }
}
