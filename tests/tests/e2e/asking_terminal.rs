//! Questions in a run's own terminal and in the live view, as tmux shows them.

use egress_lab::{Lab, eventually};
use serde_json::json;

/// It draws only once, so whatever comes back after a question is egress's doing.
const FULL_SCREEN: &str = r#"
import curses, urllib.request
def main(screen):
    curses.init_pair(1, curses.COLOR_RED, curses.COLOR_BLUE)
    screen.box()
    screen.addstr(2, 4, "my editor \u754c", curses.color_pair(1) | curses.A_BOLD)
    screen.getkey()
    screen.addstr(4, 4, urllib.request.urlopen("https://new.test/").read().strip())
    screen.addstr(5, 4, "then came " + screen.getkey())
    screen.getkey()
curses.wrapper(main)"#;

struct Tmux<'l>(&'l Lab);

impl<'l> Tmux<'l> {
    fn start(lab: &'l Lab, command: &str) -> Self {
        let start =
            lab.sh(r#"tmux -u new -d -x 100 -y 30 "$1; echo left \$?; sleep 100" >/dev/null 2>&1"#);
        start.argument(command).env("LANG", "C.UTF-8").succeeds();
        Self(lab)
    }

    /// Returns it with its colours.
    fn screen(&self) -> String {
        self.0.sh("tmux -u capture-pane -ep").succeeds().stdout
    }

    #[track_caller]
    fn shows(&self, text: &str) {
        eventually(text, || self.screen().contains(text));
    }

    fn press(&self, keys: &str) {
        self.0.sh(&format!("tmux send-keys {keys}")).succeeds();
    }
}

#[test]
fn a_full_screen_program_gets_a_host_by_a_keypress_and_its_screen_comes_back() {
    let lab = Lab::new();
    lab.write("editor.py", FULL_SCREEN);
    lab.write("/srv/job.toml", "");
    let tmux = Tmux::start(
        &lab,
        "echo before the run; egress run --ask --policy /srv/job.toml -- python3 editor.py",
    );
    tmux.shows("my editor");
    tmux.press("x");
    tmux.shows("new.test waits; press Ctrl-]");
    let drawn = |screen: String| screen.split_once("my editor").unwrap().1.to_owned();
    let before = drawn(tmux.screen());

    tmux.press("C-]");
    tmux.shows("--read new.test");
    assert!(!tmux.screen().contains("my editor"));
    tmux.press("Escape");
    tmux.shows("my editor");
    // tmux keeps the box's lines in their own character set, and egress draws them as Unicode.
    let text = |screen: String| {
        screen.replace(['\x0e', '\x0f'], "").replace('x', "│").lines().next().unwrap().to_owned()
    };
    assert_eq!(text(drawn(tmux.screen())), text(before));
    assert!(tmux.screen().contains("\x1b[1m\x1b[31m\x1b[44mmy editor"), "{:?}", tmux.screen());

    tmux.press("C-]");
    tmux.shows("s allow, and save in /srv/job.toml");
    tmux.press("s");
    tmux.shows("hello from new.test");
    eventually("the notice has gone", || !tmux.screen().contains("waits"));
    assert!(tmux.screen().contains("my editor"));
    assert!(lab.read("/srv/job.toml").contains("new.test"));
    // With no question, the key is the program's. None of those before has reached it.
    tmux.press("C-]");
    tmux.shows("then came ^]");
    tmux.press("q");
    tmux.shows("before the run\nleft 0");
}

#[test]
fn neither_keys_typed_ahead_nor_the_workers_output_answer_a_question() {
    let lab = Lab::new();
    // It prints the keys, and has the terminal reply to queries for as long as it can.
    let worker = r#"stty raw -echo; curl -s https://new.test/ & for n in $(seq 3000); do
        printf '\035y\r\033[c\033[6n\033]2;y\007\033[21t\033P$qy\033\\\005'; test -e stop && break; sleep 0.01; done; wait"#;
    lab.write("worker.sh", worker);
    let tmux = Tmux::start(&lab, "egress run --ask -- sh worker.sh");
    let waits = || lab.sh("egress pending").succeeds().stdout.contains("new.test");
    eventually("it waits", waits);
    tmux.press("y y C-] y");
    tmux.press("y");
    tmux.shows("n reject");
    // A paste is no answer either.
    tmux.press("yy");
    tmux.press("Escape");
    eventually("the question has closed", || !tmux.screen().contains("--read new.test"));
    assert!(waits() && lab.origin.connections() == 0);

    tmux.press("C-]");
    tmux.shows("n reject");
    tmux.press("n");
    lab.write("stop", "");
    tmux.shows("left 0");
    assert_eq!(lab.origin.connections(), 0);
    lab.record(json!({"event": "rejected", "by": "root"}));
}

#[test]
fn a_key_in_the_live_view_answers_the_question_that_it_shows() {
    let lab = Lab::new();
    let job = lab.run("--name job --ask", "curl -s https://new.test/").start();
    let tmux = Tmux::start(&lab, "egress flows --watch");
    tmux.shows("--read new.test");
    // One that comes before the question can have been read does nothing.
    eventually("it is answered", || {
        tmux.press("t");
        lab.origin.connections() > 0
    });
    assert_eq!(job.finish().stdout, "hello from new.test\n");
    assert!(lab.record(json!({"event": "approved", "rule": "new.test"}))["until"].is_string());
}

#[test]
fn with_no_policy_an_answer_is_saved_for_the_project_where_no_job_sees_it() {
    let lab = Lab::new();
    let tmux = Tmux::start(
        &lab,
        "sudo -u alice sh -c 'cd ~/project; /usr/local/bin/egress run --ask -- curl -s https://new.test/'",
    );
    tmux.shows("new.test waits");
    tmux.press("C-]");
    tmux.shows("s allow, and save in /home/alice/.config/egress/projects/project-");
    tmux.press("s");
    tmux.shows("left 0");
    lab.sh("ls -A").as_alice().prints("");

    let fetch = format!("{} https://new.test/", crate::VERDICT);
    let later = lab.run("", &fetch).as_alice().succeeds();
    assert_eq!(later.stdout, "200 \n");
    assert!(later.stderr.contains("adding what is saved for this project in /home/alice/.config/"));
    lab.write_for_alice("other/policy.toml", "");
    lab.run("", &fetch).as_alice().directory("/home/alice/other").prints("403 host-not-listed");
    lab.run("--policy ../other/policy.toml", &fetch).as_alice().prints("403 host-not-listed");

    let tamper = "cd ~/.config; cat egress/projects/*; mv egress old; mkdir -p egress/profiles; touch egress/profiles/sh.toml; true";
    lab.run("--rw ~/.config", tamper).as_alice().prints("");
    lab.sh("cd ~/.config; find . -type f | cut -d- -f1")
        .as_alice()
        .prints("./egress/projects/project");
    lab.sh("rm -r ~/.config/egress").as_alice().succeeds();
    lab.run("--rw ~/.config", tamper).as_alice().succeeds();
    lab.sh("find /home/alice/.config -name '*.toml'").prints("");
}
