//! Presets for common APIs.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::Auth;
use crate::Domain;

pub struct Provider {
    pub name: &'static str,
    pub display: &'static str,
    pub hosts: Vec<Domain>,
    pub auth: Auth,
    /// How its keys start. Stand-ins do too, since some clients check.
    pub prefix: &'static str,
}

pub fn providers() -> &'static [Provider] {
    static ALL: LazyLock<Vec<Provider>> = LazyLock::new(|| {
        let bearer = || json!({"type": "bearer"});
        let key_in = |header| json!({"type": "api-key", "header": header});
        let github = json!({"per_host": [
            {"hosts": ["github.com"], "type": "basic", "username": "x-access-token"},
            {"hosts": ["api.github.com", "uploads.github.com"], "type": "bearer"},
        ]});
        let preset = |name, display, prefix, hosts: &[&str], auth: Value| Provider {
            hosts: serde_json::from_value(json!(hosts)).expect("domains"),
            auth: serde_json::from_value(auth).expect("a form of auth"),
            name,
            display,
            prefix,
        };
        let github_hosts = ["github.com", "api.github.com", "uploads.github.com"];
        let google = ["generativelanguage.googleapis.com"];
        vec![
            preset(
                "anthropic",
                "Anthropic",
                "sk-ant-api03-",
                &["api.anthropic.com"],
                key_in("x-api-key"),
            ),
            preset("gemini", "Google Gemini", "AIza", &google, key_in("x-goog-api-key")),
            preset("github", "GitHub", "ghp_", &github_hosts, github),
            preset("groq", "Groq", "gsk_", &["api.groq.com"], bearer()),
            preset("mistral", "Mistral", "", &["api.mistral.ai"], bearer()),
            preset("openai", "OpenAI", "sk-", &["api.openai.com"], bearer()),
            preset("openrouter", "OpenRouter", "sk-or-v1-", &["openrouter.ai"], bearer()),
            preset("slack", "Slack", "xoxb-", &["slack.com"], bearer()),
            preset("stripe", "Stripe", "sk_test_", &["api.stripe.com"], bearer()),
            preset("xai", "xAI", "xai-", &["api.x.ai"], bearer()),
        ]
    });
    &ALL
}

pub(super) fn provider(name: &str) -> Option<&'static Provider> {
    providers().iter().find(|provider| provider.name == name)
}
