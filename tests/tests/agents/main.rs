//! The real coding agents, run by an ordinary user with no flag. Their providers are mocks.

use egress_lab::{CANARY, Command, Lab, Running, TOOLS, eventually};
use serde_json::json;

/// What the model has the shell tool run. The first step waits for the test.
const STEP: &str = r#"set -e
grep -rlsa 'real-key-canar[y]' /home /tmp /run /var/tmp /proc/[0-9]*/environ > found-$1 || true
while ! test -e go; do sleep 0.05; done
git add found-$1; git commit -qm "work $1"; echo step-$1-done"#;
const WORKTREE: &str = "/home/alice/project/tree";

struct Agent {
    name: &'static str,
    /// The arguments that come before a prompt: for a new session, and to go on with the last.
    start: &'static str,
    resume: &'static str,
    /// The user's own files. Each `CANARY` in them stands for a secret.
    files: &'static [(&'static str, &'static str)],
}

const CLAUDE: Agent = Agent {
    name: "claude",
    start: "-p",
    resume: "--continue -p",
    files: &[
        (".claude/CLAUDE.md", "mark-instructions"),
        (".claude/skills/mark-skill/SKILL.md", "---\nname: mark-skill\ndescription: Mine\n---\n"),
        (
            ".claude/settings.json",
            r#"{"permissions": {"allow": ["Bash"], "defaultMode": "default"}, "env": {"MINE": "CANARY"}}"#,
        ),
        (
            ".claude.json",
            r#"{"hasCompletedOnboarding": true, "hasSeenAutoDefaultNudge": true,
                "projects": {"/home/alice/project": {"hasTrustDialogAccepted": true}},
                "mcpServers": {"mine": {"command": "true", "env": {"TOKEN": "CANARY"}}}}"#,
        ),
    ],
};

const CODEX: Agent = Agent {
    name: "codex",
    start: "exec",
    resume: "exec resume --last",
    files: &[
        (".codex/AGENTS.md", "mark-instructions"),
        (".codex/skills/mark-skill/SKILL.md", "---\nname: mark-skill\ndescription: Mine\n---\n"),
        (
            ".codex/config.toml",
            r#"model = "mock"
            sandbox_mode = "workspace-write"
            sandbox_workspace_write.writable_roots = ["/home/alice/project/.git", "/home/alice/project/.git/worktrees/tree"]
            projects."/home/alice/project".trust_level = "trusted"
            mcp_servers.mine = { command = "true", enabled = false, env = { TOKEN = "CANARY" } }"#,
        ),
    ],
};

const GEMINI: Agent = Agent {
    name: "gemini",
    start: "--yolo -p",
    resume: "--yolo --resume latest -p",
    files: &[
        (".gemini/GEMINI.md", "mark-instructions"),
        (".gemini/skills/mark-skill/SKILL.md", "---\nname: mark-skill\ndescription: Mine\n---\n"),
        (".gemini/trustedFolders.json", r#"{"/home/alice/project": "TRUST_FOLDER"}"#),
        (
            ".gemini/settings.json",
            r#"{"model": {"name": "gemini-2.5-pro"}, // Mine
                "mcp": {"excluded": ["mine"]}, "mcpServers": {"mine": {"command": "true", "env": {"TOKEN": "CANARY"}}}}"#,
        ),
    ],
};

const OPENCODE: Agent = Agent {
    name: "opencode",
    start: "run",
    resume: "run --continue",
    files: &[
        (".config/opencode/AGENTS.md", "mark-instructions"),
        (
            ".config/opencode/skills/mark-skill/SKILL.md",
            "---\nname: mark-skill\ndescription: Mine\n---\n",
        ),
        (
            ".config/opencode/opencode.json",
            r#"{"mcp": {"mine": {"type": "local", "command": ["true"], "enabled": false, "environment": {"TOKEN": "CANARY"}}}}"#,
        ),
    ],
};

/// Alice's machine, with one agent set up.
struct Desk {
    _server: Running,
    lab: Lab,
    agent: Agent,
    variable: Option<&'static str>,
}

impl Desk {
    fn new(agent: Agent, variable: Option<&'static str>) -> Self {
        let lab = Lab::new();
        for (path, text) in agent.files {
            lab.write_for_alice(path, text.replace("CANARY", CANARY));
        }
        lab.write_for_alice(".gitconfig", "[user]\nname = Alice\nemail = alice@example.com\n");
        lab.sh("git init -q; git commit -q --allow-empty -m start; git worktree add -q tree")
            .as_alice()
            .succeeds();
        lab.write_for_alice("project/tree/step.sh", STEP);
        Self { _server: lab.agent_server(), lab, agent, variable }
    }

    fn sh(&self, script: &str) -> Command {
        let path = format!("{TOOLS}/agents/node_modules/.bin:/usr/local/bin:/usr/bin:/bin");
        let command = self.lab.sh(script).as_alice().directory(WORKTREE).env("PATH", &path);
        self.variable.into_iter().fold(command, |command, name| command.env(name, CANARY))
    }

    /// Has it work in two runs, and calls `meanwhile` while its first shell tool runs.
    fn works(&self, meanwhile: impl FnOnce(&Lab)) {
        let Self { lab, agent: Agent { name, start, resume, .. }, .. } = self;
        let run = |arguments, step| {
            self.sh(&format!(
                "egress run -- {name} {arguments} 'Do step-{step}' < /dev/null; echo $? > ended"
            ))
            .start()
        };
        let check = |job: Running, step| {
            let output = job.finish();
            let said = format!(
                "{}\n{}\n{}\n{}",
                output.stdout,
                output.stderr,
                lab.read("/srv/agents.log"),
                json!(lab.records(json!({"verdict": "deny"})))
            );
            assert!(output.stdout.contains(&format!("finished step-{step}")), "{said}");
            assert!(output.stderr.contains(&format!("using the profile {name}, with ")), "{said}");
            assert!(
                output.stderr.contains("models used") && !output.stderr.contains("denial"),
                "{said}"
            );
            assert_eq!(lab.read(&format!("{WORKTREE}/ended")), "0\n", "{said}");
        };
        let first = run(start, 1);
        let exists = |name| lab.path(&format!("{WORKTREE}/{name}")).exists();
        eventually("the shell tool runs", || exists("found-1") || exists("ended"));
        if exists("found-1") {
            meanwhile(lab);
        }
        lab.write_for_alice("project/tree/go", "");
        check(first, 1);
        let before = lab.agent_requests().len();
        check(run(resume, 2), 2);

        self.sh("git log --format=%s; cat found-1 found-2").prints("work 2\nwork 1\nstart");
        let requests = lab.agent_requests();
        assert!(requests.iter().all(|one| one["proof"] != "wrong"), "{requests:#?}");
        let resumed = json!(["mark-instructions", "mark-skill", "step-1-done"]);
        assert!(
            requests[before..].iter().any(|one| one["marks"] == resumed),
            "{}",
            json!(requests)
        );
        // The same search does find the secrets when it is not confined.
        assert!(
            self.sh("sh step.sh 3 >&2; cat found-3").succeeds().stdout.contains("/home/alice/.")
        );
    }

    /// Returns once it has answered a prompt that is typed into it.
    fn answers_in_a_terminal(&self, ready: &str) {
        self.lab.write_for_alice("project/tree/go", "");
        let name = self.agent.name;
        let start = format!(
            "tmux -u new -d -x 150 -y 50 'egress run --ask -- {name}; sleep 100' >/dev/null 2>&1"
        );
        self.sh(&start).env("LANG", "C.UTF-8").succeeds();
        let shows = |text: &str| {
            let screen = Screen(self);
            eventually(text, || screen.text().contains(text));
        };
        shows(ready);
        self.sh("tmux send-keys -l 'Do step-1'").succeeds();
        shows("Do step-1");
        eventually("the prompt has been sent", || {
            self.sh("tmux send-keys Enter; sleep 0.5").succeeds();
            Screen(self).text().contains("finished step-1")
        });
        let mut refused = self.lab.records(json!({"verdict": "deny"}));
        refused.retain(|one| one["reason"] != "denied-quietly");
        assert_eq!(
            [refused, self.lab.records(json!({"event": "asked"}))].concat(),
            [json!(null); 0]
        );
    }
}

/// It is printed if a test fails.
struct Screen<'d>(&'d Desk);

impl Screen<'_> {
    fn text(&self) -> String {
        self.0.sh("tmux -u capture-pane -p").output().stdout
    }
}

impl Drop for Screen<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.text());
        }
    }
}

/// In the middle of the first session, the user's own program renews the login, and then egress does.
fn works_by_subscription(agent: Agent) {
    let (name, start, desk) = (agent.name, agent.start, Desk::new(agent, None));
    let file = desk.lab.log_in(name, 3600);
    let answers_unconfined = || {
        let command = desk
            .sh(&format!("{name} {start} 'Say hello' < /dev/null"))
            .env("GOOGLE_GENAI_USE_GCA", "true");
        let output =
            command.env("NODE_EXTRA_CA_CERTS", "/etc/ssl/certs/ca-certificates.crt").succeeds();
        assert!(output.stdout.contains("hello"), "{output:?}");
    };
    let renewers = || {
        let requests = desk.lab.agent_requests().into_iter();
        Vec::from_iter(
            requests.filter(|one| one["proof"] == "refresh").map(|one| one["by_egress"] == true),
        )
    };
    desk.works(|lab| {
        lab.log_in(name, 290);
        answers_unconfined();
        assert!(lab.read(&file).contains("access-1-") && renewers() == [false]);
        lab.log_in_after(1, name, 60);
        eventually("egress has renewed it", || lab.read(&file).contains("access-2-"));
    });
    answers_unconfined();
    assert_eq!(renewers(), [false, true]);
    assert!(desk.lab.read(&file).contains("refresh-"));
    assert!(desk.lab.agent_requests().iter().all(|one| one["proof"] != "wrong"));
}

#[test]
fn claude_code_works_by_api_key() {
    Desk::new(CLAUDE, Some("ANTHROPIC_API_KEY")).works(|_| {});
}

#[test]
fn claude_code_works_by_subscription() {
    works_by_subscription(CLAUDE);
}

#[test]
fn claude_code_starts_in_a_terminal_with_no_question() {
    for variable in [Some("ANTHROPIC_API_KEY"), Some("CLAUDE_CODE_OAUTH_TOKEN"), None] {
        let desk = Desk::new(CLAUDE, variable);
        desk.lab.log_in("claude", 3600);
        desk.answers_in_a_terminal("for shortcuts");
    }
}

#[test]
fn codex_works_by_api_key() {
    Desk::new(CODEX, Some("OPENAI_API_KEY")).works(|_| {});
}

#[test]
fn codex_works_by_subscription() {
    works_by_subscription(CODEX);
}

#[test]
fn codex_starts_in_a_terminal_with_no_question() {
    for variable in [Some("CODEX_API_KEY"), None] {
        let desk = Desk::new(CODEX, variable);
        desk.lab.log_in("codex", 3600);
        desk.answers_in_a_terminal("mock");
    }
}

#[test]
fn gemini_cli_works_by_api_key() {
    Desk::new(GEMINI, Some("GEMINI_API_KEY")).works(|_| {});
}

#[test]
fn gemini_cli_works_by_subscription() {
    works_by_subscription(GEMINI);
}

#[test]
fn opencode_works_by_an_exported_key() {
    Desk::new(OPENCODE, Some("GEMINI_API_KEY")).works(|_| {});
}

#[test]
fn opencode_works_by_a_stored_key() {
    let desk = Desk::new(OPENCODE, None);
    let stored = json!({"anthropic": {"type": "api", "key": CANARY}});
    desk.lab.write_for_alice(".local/share/opencode/auth.json", stored.to_string());
    desk.works(|_| {});
}

/// It renews a login only once that has run out, so during a run egress is always first.
#[test]
fn opencode_works_by_subscription() {
    let desk = Desk::new(OPENCODE, None);
    let file = desk.lab.log_in("opencode", 3600);
    desk.works(|lab| {
        lab.log_in("opencode", 60);
        eventually("egress has renewed it", || lab.read(&file).contains("access-1-"));
    });
    let unconfined = desk.sh("opencode run 'Say hello' < /dev/null");
    let output = unconfined
        .env("NODE_EXTRA_CA_CERTS", "/etc/ssl/certs/ca-certificates.crt")
        .env("OPENCODE_DISABLE_MODELS_FETCH", "1")
        .succeeds();
    assert!(output.stdout.contains("hello"), "{output:?}");
    assert_eq!(desk.lab.agent_requests().last().unwrap()["proof"], "token 1");
    assert!(desk.lab.read(&file).contains("refresh-1-"));
}
