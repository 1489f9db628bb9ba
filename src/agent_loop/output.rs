//! Reads what an agent prints: what to show a person, its answer, what it spent, and why it failed.
//!
//! Only an agent's own error events are searched for a rate limit, never its words or a tool's output.

use policy::ApiError;
use sandbox::ExitStatus;
use serde_json::Value;

use super::lines::Tail;
use crate::config::agent::Output;

/// How many refused logins an agent may retry. The first may only mean that a token is to be refreshed.
const LOGIN_TRIES: u64 = 3;
const LIMIT_WORDS: [&str; 6] =
    ["status: 429", "too many requests", "usage limit", "rate limit", "daily quota", "resource_exhausted"];
const LOGIN_WORDS: [&str; 5] =
    ["401 unauthorized", "api key not valid", "not logged in", "check your plan and billing", "could not be refreshed"];
/// What gemini exits with when it can't log in, as after a refused refresh. It prints no event then.
const GEMINI_LOGIN_STATUS: u8 = 41;
/// What aider prints after the model's answer.
const AIDERS_OWN: [&str; 5] = ["Tokens: ", "Cost: ", "Applied edit to ", "Commit ", "Summarization failed"];

#[derive(Default)]
pub struct Turn {
    /// The agent's own last words.
    pub answer: Tail,
    /// Whether its events say that the turn is over.
    pub is_over: bool,
    pub error: Option<String>,
    pub snag: Option<ApiError>,
    pub cost: Option<f64>,
    pub tokens: u64,
    /// Whether it has printed an event. From then on, plain lines are not its answer.
    pub has_events: bool,
    resets_at: Option<u64>,
    /// The start of a line that comes in pieces.
    unshown: String,
}

impl Turn {
    /// Returns what to show.
    pub fn read(&mut self, format: Output, line: &str, is_whole: bool) -> Option<String> {
        let follow = match format {
            Output::Claude => Self::claude,
            Output::Codex => Self::codex,
            Output::Gemini => Self::gemini,
            Output::Opencode => Self::opencode,
            Output::Aider if AIDERS_OWN.iter().any(|start| line.starts_with(start)) => return self.aider(line),
            Output::Aider | Output::Text => return self.text(line, is_whole),
        };
        match serde_json::from_str::<Value>(line).ok().filter(|event| is_whole && event["type"].is_string()) {
            Some(event) => {
                if !std::mem::replace(&mut self.has_events, true) {
                    self.answer = Tail::default();
                }
                follow(self, &event).filter(|shown| !shown.trim().is_empty())
            }
            None if self.has_events => is_whole.then(|| line.into()),
            None => self.text(line, is_whole),
        }
    }

    pub fn end(&mut self, format: Output, ending: ExitStatus) {
        if format == Output::Gemini && matches!(ending, ExitStatus::Exited(GEMINI_LOGIN_STATUS)) {
            self.error.get_or_insert_with(|| format!("exit status {GEMINI_LOGIN_STATUS}"));
            self.snag = Some(ApiError::Login);
        }
    }

    fn text(&mut self, line: &str, is_whole: bool) -> Option<String> {
        self.answer.push(line);
        self.answer.push(if is_whole { "\n" } else { " (cut)\n" });
        Some(line.into())
    }

    fn aider(&mut self, line: &str) -> Option<String> {
        let session = line.strip_suffix(" session.").and_then(|line| line.rsplit_once('$')?.1.parse::<f64>().ok());
        self.cost_so_far(&session.into());
        Some(line.into())
    }

    fn claude(&mut self, event: &Value) -> Option<String> {
        match (text(&event["type"]), text(&event["subtype"])) {
            ("assistant", _) => {
                if matches!(text(&event["error"]), "authentication_failed" | "billing_error") {
                    self.snag = Some(ApiError::Login);
                }
                let describe = |block: &Value| match text(&block["type"]) {
                    "text" => Some(text(&block["text"]).to_owned()),
                    "tool_use" => Some(call(text(&block["name"]), &block["input"])),
                    _ => None,
                };
                let blocks = event["message"]["content"].as_array()?;
                // A task in the background can start another turn.
                self.is_over = false;
                Some(blocks.iter().filter_map(describe).collect::<Vec<_>>().join("\n"))
            }
            ("rate_limit_event", _) => {
                let limit = &event["rate_limit_info"];
                if limit["status"] == "rejected" {
                    self.resets_at = limit["resetsAt"].as_u64();
                    self.snag = Some(ApiError::Limit { until: self.resets_at });
                }
                None
            }
            ("system", "api_retry") => {
                if event["error_status"] == 401 && event["attempt"].as_u64() >= Some(LOGIN_TRIES) {
                    (self.is_over, self.error, self.snag) = (true, Some("status 401".into()), Some(ApiError::Login));
                }
                Some(format!("(asking the model again: {})", text(&event["error"])))
            }
            ("result", subtype) => {
                self.cost_so_far(&event["total_cost_usd"]);
                let counts =
                    ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
                counts.iter().for_each(|name| self.count(&event["usage"][name]));
                self.is_over = true;
                if event["is_error"] != true && !subtype.starts_with("error") {
                    (self.error, self.snag) = (None, None);
                    return self.say(text(&event["result"])).and(None);
                }
                self.error = Some(event["result"].as_str().unwrap_or(subtype).into());
                self.snag = match (event["api_error_status"].as_u64(), text(&event["api_error"])) {
                    (Some(429), _) | (_, "usage_limit_reached") => Some(ApiError::Limit { until: self.resets_at }),
                    (Some(401), _) | (_, "no_credential") => Some(ApiError::Login),
                    _ => self.snag,
                };
                None
            }
            _ => None,
        }
    }

    fn codex(&mut self, event: &Value) -> Option<String> {
        let item = &event["item"];
        match (text(&event["type"]), text(&item["type"])) {
            ("item.completed", "agent_message") => self.say(text(&item["text"])),
            ("item.started", "command_execution") => Some(call("shell", item)),
            ("item.completed", "file_change") => Some(call("edit", &item["changes"][0])),
            ("turn.completed", _) => {
                ["input_tokens", "output_tokens"].iter().for_each(|name| self.count(&event["usage"][name]));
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
            self.unshown.push_str(piece);
            let whole = self.unshown.rfind('\n').or((self.unshown.len() > 1 << 16).then_some(self.unshown.len()))?;
            let rest = self.unshown.split_off(whole);
            return Some(std::mem::replace(&mut self.unshown, rest.trim_start_matches('\n').into()));
        }
        let shown = match kind {
            "tool_use" => {
                self.answer = Tail::default();
                Some(call(text(&event["tool_name"]), &event["parameters"]))
            }
            "result" => {
                self.count(&event["stats"]["total_tokens"]);
                self.is_over = true;
                (event["status"] != "success").then(|| self.fail(text(&event["error"]["message"]), None)).flatten()
            }
            _ => None,
        };
        let unshown = Some(std::mem::take(&mut self.unshown)).filter(|text| !text.is_empty());
        Some(unshown.into_iter().chain(shown).collect::<Vec<_>>().join("\n"))
    }

    fn opencode(&mut self, event: &Value) -> Option<String> {
        let part = &event["part"];
        match text(&event["type"]) {
            "step_start" => self.is_over = false,
            "text" => return self.say(text(&part["text"])),
            "tool_use" => return Some(call(text(&part["tool"]), &part["state"]["input"])),
            "step_finish" => {
                self.cost = self.cost.into_iter().chain(amount(&part["cost"])).reduce(|sum, cost| sum + cost);
                self.count(&part["tokens"]["total"]);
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

    fn say(&mut self, answer: &str) -> Option<String> {
        self.answer = Tail::default();
        self.answer.push(answer);
        Some(answer.into())
    }

    /// For a report that includes the earlier ones.
    fn cost_so_far(&mut self, dollars: &Value) {
        self.cost = self.cost.into_iter().chain(amount(dollars)).reduce(f64::max);
    }

    fn count(&mut self, tokens: &Value) {
        self.tokens = self.tokens.saturating_add(tokens.as_u64().unwrap_or(0));
    }

    fn fail(&mut self, message: &str, status: Option<u64>) -> Option<String> {
        let lower = message.to_lowercase();
        let has = |words: &[&str]| status.is_none() && words.iter().any(|word| lower.contains(word));
        let login = (status == Some(401) || has(&LOGIN_WORDS)).then_some(ApiError::Login);
        self.snag = login.or((status == Some(429) || has(&LIMIT_WORDS)).then_some(ApiError::Limit { until: None }));
        (self.is_over, self.error) = (true, Some(message.into()));
        Some(message.into())
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn amount(value: &Value) -> Option<f64> {
    value.as_f64().filter(|amount| (0.0..1e9).contains(amount))
}

/// One line for a call of a tool.
fn call(tool: &str, input: &Value) -> String {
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
            (Output::Opencode, r#"{"type":"error","error":{"data":{"statusCode":500,"message":"rate limit"}}}"#, None),
            (Output::Claude, r#"{"type":"result","subtype":"success","is_error":true,"api_error_status":429}"#, limit),
            (Output::Claude, r#"{"type":"result","is_error":false,"result":"status: 429, rate limit"}"#, None),
            (Output::Text, r#"{"type":"result","is_error":true,"api_error_status":429}"#, None),
        ] {
            assert_eq!(read(format, line).0.snag, expected, "{line}");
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
