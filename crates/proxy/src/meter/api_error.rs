//! Reads a model API's refusal: what kind it is and, for a rate limit, when it ends. Each provider says that in its own way.

use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use hyper::header::HeaderMap;
use serde_json::Value;

use crate::usage::ApiError;

/// `body` is as much of the reply's body as has arrived. `now` is the time since 1970.
pub fn classify(status: StatusCode, headers: &HeaderMap, body: &[u8], now: Duration) -> Option<ApiError> {
    match ApiError::of_status(status.as_u16().into()) {
        _ if status.is_client_error() && ApiError::is_about_credit(&String::from_utf8_lossy(body)) => {
            Some(ApiError::NoCredit)
        }
        Some(ApiError::Limit { .. }) => {
            let until = reset_in_body(body, now).or_else(|| reset_in_headers(headers, now));
            Some(ApiError::Limit { until: until.map(|time| time.as_secs_f64().ceil() as u64) })
        }
        error => error,
    }
}

fn reset_in_body(body: &[u8], now: Duration) -> Option<Duration> {
    let body: Value = serde_json::from_slice(body).ok()?;
    // Google wraps the error in a list if the request asked for a stream.
    let error = &body.get(0).unwrap_or(&body)["error"];
    let seconds = |name: &str| Duration::try_from_secs_f64(error[name].as_f64()?).ok();
    let details = error["details"].as_array().into_iter().flatten();
    let delays = details.flat_map(|detail| [&detail["retryDelay"], &detail["metadata"]["quotaResetDelay"]]);
    let delay = delays.filter_map(|delay| humantime::parse_duration(delay.as_str()?).ok()).max();
    seconds("resets_at").or_else(|| now.checked_add(seconds("resets_in_seconds").or(delay)?))
}

fn reset_in_headers(headers: &HeaderMap, now: Duration) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let number = |name: &str| text(name)?.parse::<f64>().ok();
    let seconds = |name: &str| Duration::try_from_secs_f64(number(name)?).ok();
    let delay = seconds("retry-after").or_else(|| Some(seconds("retry-after-ms")? / 1000));
    let date = || httpdate::parse_http_date(text("retry-after")?).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok();
    // Codex has a short and a long window, and the later of the full ones decides.
    let codex = || {
        let full = ["primary", "secondary"].into_iter().filter(|window| {
            number(&format!("x-codex-{window}-used-percent")).map_or(*window == "primary", |used| used >= 100.0)
        });
        full.filter_map(|window| seconds(&format!("x-codex-{window}-reset-at"))).max()
    };
    let openai = || {
        let resets = ["x-ratelimit-reset-requests", "x-ratelimit-reset-tokens"].into_iter().filter_map(text);
        now.checked_add(resets.filter_map(|delay| humantime::parse_duration(delay).ok()).min()?)
    };
    // OpenRouter gives the time in milliseconds.
    let openrouter = || Some(seconds("x-ratelimit-reset")? / 1000).filter(|time| *time > now);
    let stated = delay.and_then(|delay| now.checked_add(delay)).or_else(date);
    stated.or(seconds("anthropic-ratelimit-unified-reset")).or_else(codex).or_else(openai).or_else(openrouter)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(status: u16, headers: &[(&str, &str)], body: &str) -> Option<ApiError> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        classify(StatusCode::from_u16(status).unwrap(), &headers, body.as_bytes(), Duration::from_secs(1000))
    }

    #[test]
    fn each_providers_reset_time_is_found() {
        let codex = |used| {
            [
                ("x-codex-primary-reset-at", "2000"),
                ("x-codex-secondary-reset-at", "9000"),
                ("x-codex-secondary-used-percent", used),
            ]
        };
        for (headers, body, until) in [
            (&[("retry-after", "30")][..], "", 1030),
            (&[("retry-after-ms", "1500")], "", 1002),
            (&[("retry-after", "Thu, 01 Jan 1970 01:00:00 GMT")], "", 3600),
            (&[("anthropic-ratelimit-unified-reset", "5000")], "", 5000),
            (&codex("40"), "", 2000),
            (&codex("100.0"), "", 9000),
            (&[("x-ratelimit-reset-tokens", "6m0s")], "", 1360),
            (&[("x-ratelimit-reset", "4000000")], "", 4000),
            (&[], r#"{"error":{"type":"usage_limit_reached","resets_at":7000}}"#, 7000),
            (&[], r#"{"error":{"resets_in_seconds":60}}"#, 1060),
            (&[], r#"[{"error":{"message":"check your plan and billing","details":[{"retryDelay":"34.07s"}]}}]"#, 1035),
            (&[], r#"{"error":{"details":[{"metadata":{"quotaResetDelay":"1h2m3.5s"}}]}}"#, 4724),
        ] {
            assert_eq!(read(429, headers, body), Some(ApiError::Limit { until: Some(until) }), "{headers:?} {body}");
        }
        for absurd in ["-1", "1e300", "soon"] {
            assert_eq!(read(429, &[("retry-after", absurd)], ""), Some(ApiError::Limit { until: None }));
        }
    }

    #[test]
    fn an_empty_account_is_told_from_a_limit_and_an_outage() {
        for (status, body, expected) in [
            (429, r#"{"error":{"code":"insufficient_quota"}}"#, Some(ApiError::NoCredit)),
            (400, r#"{"error":{"message":"Your credit balance is too low"}}"#, Some(ApiError::NoCredit)),
            (402, "", Some(ApiError::NoCredit)),
            (529, "", Some(ApiError::Outage)),
            (400, r#"{"error":{"message":"prompt is too long"}}"#, None),
        ] {
            assert_eq!(read(status, &[], body), expected, "{status} {body}");
        }
    }
}
