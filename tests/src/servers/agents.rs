//! The providers of coding agents, and a user's logins for them.

use crate::{ALICE, CANARY, Lab, Running, TOOLS, address};
use serde_json::{Value, json};
use std::{fs, os::unix::fs::chown, time::UNIX_EPOCH};

const HOSTS: [&str; 9] = [
    "api.anthropic.com",
    "api.openai.com",
    "auth.openai.com",
    "chatgpt.com",
    "cloudcode-pa.googleapis.com",
    "generativelanguage.googleapis.com",
    "oauth2.googleapis.com",
    "platform.claude.com",
    "www.googleapis.com",
];
const LOG: &str = "/srv/agents.log";

impl Lab {
    /// It takes `CANARY` as a key, and the tokens of [`Self::log_in`].
    pub fn agent_server(&self) -> Running {
        let leaf = self.pki.issue_for_all(&HOSTS);
        self.write("/srv/pki/agents.pem", leaf.cert.pem() + &leaf.signing_key.serialize_pem());
        self.write(LOG, "");
        HOSTS.iter().for_each(|name| self.resolver.point(name, address::SPARE));
        let server = self.world.sh(r#"exec python3 -c "$1""#).argument(include_str!("agents.py"));
        let server =
            server.env("PYTHONPATH", &format!("{TOOLS}/python")).env("KEY", CANARY).start();
        assert_eq!(server.line(), "up");
        server
    }

    /// Returns each request that it has had, with its `place`, `proof` and `marks`.
    pub fn agent_requests(&self) -> Vec<Value> {
        self.read(LOG).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Replaces a file of Alice's in one step. `path` starts at her home.
    pub fn write_for_alice(&self, path: &str, contents: impl AsRef<[u8]>) {
        let (home, new) = (self.path("/home/alice"), format!("/home/alice/{path}.new"));
        self.write(&new, contents);
        for part in self.path(&new).ancestors().take_while(|part| *part != home) {
            chown(part, Some(ALICE), Some(ALICE)).unwrap();
        }
        fs::rename(self.path(&new), home.join(path)).unwrap();
    }

    /// Gives Alice the first tokens of a subscription, as `program` stores them, and returns their file.
    /// The access token has `seconds` left.
    pub fn log_in(&self, program: &str, seconds: i64) -> String {
        self.log_in_after(0, program, seconds)
    }

    /// The same, with the tokens that so many `renewals` have led to.
    pub fn log_in_after(&self, renewals: u32, program: &str, seconds: i64) -> String {
        let end = UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 + seconds;
        let access = format!("access-{renewals}-{CANARY}");
        let refresh =
            format!("refresh-{}-{CANARY}", if program == "gemini" { 0 } else { renewals });
        let (path, mut login) = match program {
            "claude" => (
                ".claude/.credentials.json",
                json!({"claudeAiOauth": {
                    "accessToken": access, "refreshToken": refresh, "expiresAt": end * 1000,
                    "scopes": ["user:inference", "user:profile"], "subscriptionType": "max",
                }}),
            ),
            "codex" => {
                let account = json!({"chatgpt_plan_type": "plus", "chatgpt_account_id": "account", "chatgpt_user_id": "user"});
                let identity =
                    json!({"email": "alice@example.com", "https://api.openai.com/auth": account});
                let tokens = json!({
                    "id_token": self.jwt(&identity, &format!("id-{CANARY}")),
                    "access_token": self.jwt(&json!({"exp": end}), &access),
                    "refresh_token": refresh, "account_id": "account",
                });
                let login = json!({"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": tokens, "last_refresh": "2026-01-01T00:00:00Z"});
                (".codex/auth.json", login)
            }
            "opencode" => (
                ".local/share/opencode/auth.json",
                json!({"openai": {
                    "type": "oauth", "access": self.jwt(&json!({"exp": end}), &access),
                    "refresh": refresh, "expires": end * 1000, "accountId": "account",
                }}),
            ),
            _ => (
                ".gemini/oauth_creds.json",
                json!({"access_token": access, "refresh_token": refresh, "token_type": "Bearer", "expiry_date": end * 1000}),
            ),
        };
        login["unknown"] = json!({"token": format!("other-{CANARY}")});
        self.write_for_alice(path, login.to_string());
        format!("/home/alice/{path}")
    }

    fn jwt(&self, claims: &Value, signature: &str) -> String {
        let claims = self.sh("basenc --base64url -w0 | tr -d =").input(claims.to_string());
        format!("eyJhbGciOiJSUzI1NiJ9.{}.{signature}", claims.succeeds().stdout)
    }
}
