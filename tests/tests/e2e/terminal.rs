//! `egress run` under an interactive shell.

use egress_lab::{Command, Lab, Terminal, eventually};

const SHELL: &str = "PS1='prompt> ' exec bash --norc --noediting -i";

fn shell(command: Command) -> Terminal {
    let mut terminal = command.in_terminal();
    terminal.expect("prompt> ");
    terminal
}

/// Types a command line, and returns what it printed.
fn enter(terminal: &mut Terminal, line: &str) -> String {
    begin(terminal, line);
    terminal.expect("prompt> ")
}

fn begin(terminal: &mut Terminal, line: &str) {
    terminal.type_keys(&format!("{line}\n"));
    terminal.expect(&format!("{line}\r\n"));
}

#[test]
fn the_worker_gets_a_terminal_of_its_own_that_works_like_the_callers() {
    let lab = Lab::new();
    for command in [lab.sh(SHELL), lab.sh(SHELL).as_alice()] {
        let mut terminal = shell(command);
        terminal.resize(31, 99);
        let (modes, device) =
            (enter(&mut terminal, "stty -g"), enter(&mut terminal, "stat -Lc %d /dev/stdin"));
        assert_eq!(enter(&mut terminal, "egress run -- stty -g"), modes);
        assert_ne!(enter(&mut terminal, "egress run -- stat -Lc %d /dev/stdin"), device);
        assert_eq!(
            enter(&mut terminal, "egress run -- sh -c 'tty; stty size; ls /dev/pts | xargs'"),
            "/dev/pts/0\r\n31 99\r\n0 ptmx\r\n"
        );

        begin(
            &mut terminal,
            "egress run -- sh -c 'trap \"stty size; b=1\" WINCH; echo up; until test $b; do sleep 0.05; done; read b; echo got $b; cat'",
        );
        terminal.expect("up\r\n");
        terminal.resize(40, 120);
        terminal.expect("40 120\r\n");
        terminal.type_keys("typo\x7f\x7fped\n");
        terminal.expect("got typed\r\n");
        terminal.type_keys("\x04");
        terminal.expect("prompt> ");
        assert_eq!(enter(&mut terminal, "echo $?; stty -g"), format!("0\r\n{modes}"));
    }
}

#[test]
fn ctrl_c_reaches_the_worker_and_stops_a_script_that_ran_it() {
    let lab = Lab::new();
    let mut terminal = shell(lab.sh(SHELL).as_alice());
    begin(
        &mut terminal,
        "egress run -- sh -c 'trap \"exit 3\" INT; echo up; while :; do sleep 0.05; done'; echo status $?",
    );
    terminal.expect("up\r\n");
    terminal.type_keys("\x03");
    terminal.expect("status 3\r\n");
    for ending in ["", " | cat"] {
        terminal.expect("prompt> ");
        begin(
            &mut terminal,
            &format!(
                "bash -c 'egress run -- sh -c \"echo up; exec sleep 600\"{ending}; echo went on'"
            ),
        );
        terminal.expect("up\r\n");
        terminal.type_keys("\x03");
        assert!(!terminal.expect("prompt> ").contains("went on"));
        begin(&mut terminal, "echo $?");
        terminal.expect("130\r\n");
    }
}

#[test]
fn ctrl_z_stops_the_job_and_fg_continues_it() {
    let lab = Lab::new();
    let mut terminal = shell(lab.sh(SHELL));
    for ending in ["", " | cat"] {
        begin(
            &mut terminal,
            &format!("egress run -- sh -c 'echo up; read line; echo got $line'{ending}"),
        );
        terminal.expect("up\r\n");
        terminal.type_keys("\x1a");
        terminal.expect("Stopped");
        terminal.expect("prompt> ");
        assert_eq!(enter(&mut terminal, "echo the shell reads"), "the shell reads\r\n");
        begin(&mut terminal, "fg");
        terminal.expect("\r\n");
        terminal.type_keys("more\n");
        terminal.expect("got more\r\n");
        terminal.expect("prompt> ");
    }
}

#[test]
fn redirected_streams_are_not_terminals_and_a_prompt_still_works() {
    let lab = Lab::new();
    let mut terminal = shell(lab.sh(SHELL));
    let which = "egress run -- sh -c 'for n in 0 1 2; do test -t $n && printf $n; done; echo; echo aside >&2'";
    assert_eq!(enter(&mut terminal, &format!("{which} 2>log")), "01\r\n");
    assert_eq!(enter(&mut terminal, &format!("{which} >out </dev/null")), "aside\r\n");
    assert_eq!((lab.read("log").as_str(), lab.read("out").as_str()), ("aside\n", "2\n"));

    begin(
        &mut terminal,
        "echo piped | egress run -- python3 -c 'import getpass; print(input(), getpass.getpass()[::-1])' | cat",
    );
    terminal.expect("Password: ");
    terminal.type_keys("hunter2\n");
    assert!(!terminal.expect("piped 2retnuh\r\n").contains("hunter2"));
}

#[test]
fn a_pager_and_the_shell_keep_the_keys_that_are_theirs() {
    let lab = Lab::new();
    let mut terminal = shell(lab.sh(SHELL));
    let pager = "sh -c 'read line; stty -icanon -echo </dev/tty; echo $line; echo key $(head -c1 /dev/tty); stty sane </dev/tty; touch done'";
    begin(
        &mut terminal,
        &format!(
            "egress run -- sh -c 'echo page; until test -e done; do sleep 0.05; done' | {pager}"
        ),
    );
    terminal.expect("page\r\n");
    terminal.type_keys("q");
    terminal.expect("key q\r\n");
    terminal.expect("prompt> ");

    begin(&mut terminal, "egress run -- sh -c 'echo up; until test -e end; do sleep 0.05; done' &");
    terminal.expect("up\r\n");
    begin(&mut terminal, "touch end; wait $!; echo status $?");
    terminal.expect("status 0\r\n");
}

#[test]
fn the_worker_cannot_type_into_a_terminal() {
    let lab = Lab::new();
    let mut terminal = shell(lab.sh(SHELL));
    let output = enter(
        &mut terminal,
        "egress run -- python3 -c 'import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b\"x\")'",
    );
    assert!(output.contains("Operation not permitted"), "{output}");
}

#[test]
fn a_script_hears_of_a_ctrl_c_that_the_worker_handled() {
    let lab = Lab::new();
    let mut terminal = shell(lab.sh(SHELL));
    lab.write("job", "trap 'echo script heard' INT\negress run -- sh -c 'trap \"exit 2\" INT; echo up; while :; do sleep 0.05; done'");
    begin(&mut terminal, "sh job");
    terminal.expect("up\r\n");
    terminal.type_keys("\x03");
    terminal.expect("script heard\r\n");
}

#[test]
fn a_worker_that_outlives_its_terminal_is_not_left_waiting_for_it() {
    let lab = Lab::new();
    let job = "trap '' HUP; echo up; read line; yes | head -c 1000000; touch finished";
    let mut terminal = lab.run("", job).in_terminal();
    terminal.expect("up\r\n");
    terminal.hang_up();
    eventually("the job has finished", || {
        lab.path("finished").exists() && lab.node.processes().is_empty()
    });
}

#[test]
fn sudo_may_ask_for_a_password() {
    let lab = Lab::new();
    lab.sh("echo 'bob ALL=(ALL) ALL' >> /etc/sudoers; sed -i \"s|^bob:.|bob:$(openssl passwd -6 hunter2)|\" /etc/shadow").succeeds();
    let mut terminal = shell(lab.sh(SHELL).as_bob());
    begin(&mut terminal, "echo piped | egress run -- sh -c 'cat; id -un'");
    terminal.expect("password for bob: ");
    terminal.type_keys("hunter2\n");
    terminal.expect("piped\r\nbob\r\n");
}
