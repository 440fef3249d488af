//! What a job is given without asking, and its own home.

use crate::not_run;
use egress_lab::{CANARY, Lab, RUST, TOOLS};

#[test]
fn no_file_of_the_users_is_there_unless_it_is_a_tool_or_is_named() {
    let lab = Lab::new();
    let in_home = ".bashrc .bash_history .ssh/id_ed25519 .gemini/oauth_creds.json .config/chromium/Default/Logins other/.env other/bin/tool \
        .cargo/credentials.toml .cache/huggingface/token .local/share/keyrings/login .m2/settings-security.xml .npm/_logs/debug.log";
    let elsewhere = [
        "/home/bob/open",
        "/srv/data/open",
        "/mnt/disk/open",
        "/var/lib/app/open",
        "/tmp/open",
        "/run/open",
    ];
    let paths = in_home
        .split_whitespace()
        .map(|name| format!("/home/alice/{name}"))
        .chain(elsewhere.map(String::from));
    paths.for_each(|path| lab.write(&path, if path.ends_with("tool") { "tool" } else { CANARY }));
    lab.sh("chown -R alice /home/alice").succeeds();
    let search = format!(
        "grep -rls {} /home /root /srv /mnt /media /var/lib/app /tmp /run | wc -l; ls /home; cat ~/other/bin/tool",
        &CANARY[..12]
    );
    let path = "/home/alice/other/bin:/home/alice:/home:/srv:/usr/local/bin:/usr/bin";
    lab.sh(&search).as_alice().prints("17\nalice\nbob\ntool");
    for flags in ["", "--root", "--keep-home"] {
        lab.run(flags, &search)
            .as_alice()
            .env("PATH", path)
            .env("JAVA_HOME", "/home/alice")
            .prints("0\nalice\ntool");
    }
    lab.run("", "ls /dev | xargs; ls -d /mnt /media /srv /var/log 2>/dev/null || true")
        .as_alice()
        .prints("fd full null ptmx pts random shm stderr stdin stdout tty urandom zero");
}

#[test]
fn toolchains_in_the_home_work_with_no_flag_and_stay_as_they_were() {
    let lab = Lab::new();
    let set_up = format!(
        r#"set -e; cd; mkdir -p .rustup/toolchains/stable .cargo/bin .nvm/versions/node/v20/bin .local/bin .local/share/uv/tools/uv/bin sdk/go1 opt/jdk/bin opt/jdk/lib
        for tool in cargo rustc; do printf '#!/bin/sh\nexec ~/.rustup/toolchains/stable/bin/%s "$@"\n' $tool > .cargo/bin/$tool; done
        printf '#!/bin/sh\ncat $(dirname $0)/../lib/greeting\n' > opt/jdk/bin/greet; echo hello > opt/jdk/lib/greeting; chmod +x .cargo/bin/* opt/jdk/bin/*
        cp -rL $(dirname $(realpath /usr/bin/npm))/.. .nvm/versions/node/v20/npm; ln -s ../npm/bin/npm-cli.js .nvm/versions/node/v20/bin/npm
        cp {TOOLS}/python/bin/uv .local/share/uv/tools/uv/bin; ln -s ~/.local/share/uv/tools/uv/bin/uv .local/bin"#
    );
    lab.sh(&set_up).as_alice().succeeds();
    lab.sh(&format!("mount --bind {RUST} /home/alice/.rustup/toolchains/stable")).succeeds();
    for (path, bytes) in lab.npm_package("greet", 10) {
        lab.origin.publish(&path, bytes);
    }
    let path = "/home/alice/.cargo/bin:/home/alice/.nvm/versions/node/v20/bin:/home/alice/.local/bin:/home/alice/opt/jdk/bin:/usr/local/bin:/usr/bin";
    let script = "set -e; greet; cargo new -q app; (cd app; cargo run -q); command -v npm; echo '{}' > package.json; npm install --silent --registry https://registry.test greet; ls node_modules
        python3 -m venv .venv; .venv/bin/pip --version | cut -c1-3; uv venv -q other; echo changed | tee ~/.cargo/bin/cargo ~/.nvm/new > ~/.local/bin/new";
    let files = "find ~ -xdev -path ~/project -prune -o -type f -printf '%p %T@\\n' | sort | cksum";
    let before = lab.sh(files).as_alice().succeeds().stdout;
    lab.run("--read '*'", script)
        .as_alice()
        .env("PATH", path)
        .prints("hello\nHello, world!\n/home/alice/.nvm/versions/node/v20/bin/npm\ngreet\npip");
    lab.sh(files).as_alice().prints(&before);
    lab.sh("git -C app status --short | xargs; .venv/bin/python -c 'print(1)'")
        .as_alice()
        .prints("?? .gitignore ?? Cargo.lock ?? Cargo.toml ?? src/\n1");
}

#[test]
fn roots_own_tools_and_caches_serve_its_jobs() {
    let lab = Lab::new();
    lab.write(
        "/root/.cargo/bin/tool",
        "#!/bin/sh\ncat ~/.cargo/registry/index/old; echo new > ~/.cargo/registry/index/old",
    );
    lab.write("/root/.cargo/registry/index/old", "cached");
    lab.write("/srv/cargo/registry/old", "moved");
    lab.write("/srv/cargo/credentials.toml", "");
    lab.sh("chmod +x ~/.cargo/bin/tool; PATH=~/.cargo/bin:$PATH egress run -- tool; cat ~/.cargo/registry/index/old").prints("cachedcached");
    lab.run("", "cd $CARGO_HOME; touch .package-cache; cat registry/old; ls")
        .env("CARGO_HOME", "/srv/cargo")
        .prints("movedregistry");
}

#[test]
fn a_home_ends_with_its_job_unless_it_is_kept_and_clean_removes_a_kept_one() {
    let lab = Lab::new();
    lab.sh("mkdir -p /srv/state /var/lib/egress; mount --bind /srv/state /var/lib/egress")
        .succeeds();
    lab.sh("mkdir -p ~/second ~/.npm/_cacache; git config --global user.name Alice")
        .as_alice()
        .succeeds();
    let count =
        "for file in ~/.count ~/.npm/_cacache/count; do echo >> $file; wc -l < $file; done | xargs";
    let said = lab
        .run("", "mkdir ~/results; echo work > ~/results/a; stat -fc %T ~ /tmp")
        .as_alice()
        .succeeds();
    assert!(
        !said.stdout.contains("tmpfs") && said.stderr.contains("discarded \"/home/alice/results\""),
        "{said:?}"
    );
    lab.run("--keep-home", "git config --global user.name Job").as_alice().succeeds();
    for (flags, counts) in
        [("", "1 1"), ("--keep-home", "1 1"), ("--keep-home", "2 2"), ("", "1 1")]
    {
        lab.run(flags, count).as_alice().prints(counts);
    }
    lab.run("--keep-home", count).as_alice().directory("/home/alice/second").prints("1 1");
    lab.run("--keep-home --user bob", "cat ~/.count 2>/dev/null; true").as_alice().prints("");

    let first =
        lab.run("--keep-home", "git config user.name; read line; cat ~/.note").as_alice().start();
    assert_eq!(first.line(), "Job");
    lab.run("--keep-home", "echo shared > ~/.note").as_alice().succeeds();
    let projects = |command: &str| format!("egress clean {command} | cut -d, -f1");
    lab.sh(&projects("--list"))
        .as_alice()
        .prints("\"/home/alice/project\" (alice\n\"/home/alice/second\" (alice");
    lab.sh(&projects(""))
        .as_alice()
        .prints("kept \"/home/alice/project\" (alice\nremoved \"/home/alice/second\" (alice");
    assert_eq!(first.finish().stdout, "shared\n");
    lab.sh(&projects(".")).as_alice().prints("removed \"/home/alice/project\" (alice");
    lab.sh(&format!("{}; ls /srv/state/homes /srv/state/jobs | xargs", projects("")))
        .prints("removed \"/home/alice/project\" (bob\n/srv/state/homes: /srv/state/jobs:");
    lab.sh("ls -A ~/.npm/_cacache").as_alice().prints("");
}

#[test]
fn what_a_job_leaves_in_its_home_leads_egress_nowhere_and_is_always_removed() {
    let lab = Lab::new();
    lab.sh("mkdir -m 777 /srv/victim").succeeds();
    let script = r#"rm -rf ~/.pki ~/.gitconfig ~/.config; for name in .pki .config .nvm; do ln -s /srv/victim ~/$name; done; ln -s /srv/victim/file ~/.gitconfig
        cd /tmp; python3 -c 'import os; [(os.mkdir("d"), os.chdir("d")) for _ in range(20000)]'"#;
    let first = lab.run("--keep-home", script).as_alice().start();
    let output = first.with_patience(std::time::Duration::from_secs(600)).finish();
    assert!(output.status.success(), "{output:?}");
    lab.sh("mkdir ~/.nvm; echo real > ~/.nvm/file; git config --global user.name Alice")
        .as_alice()
        .succeeds();
    lab.run("--keep-home", "cat ~/.nvm/file; git config user.name")
        .as_alice()
        .prints("real\nAlice");
    lab.sh("find /srv/victim /var/lib/egress/jobs -mindepth 1").prints("");
}

#[test]
fn rw_makes_a_missing_directory_for_its_user() {
    let lab = Lab::new();
    lab.run("--rw ~/out/deep", "echo kept > ~/out/deep/file").as_alice().succeeds();
    lab.sh("cd /home/alice; stat -c %U out out/deep out/deep/file | uniq").prints("alice");
    not_run(lab.run("--rw /srv/closed", "true").as_alice(), &["--rw: cannot make /srv/closed"]);
}

#[test]
fn a_run_that_fails_says_what_it_was_not_given() {
    let lab = Lab::new();
    lab.write("/srv/own/tool", "#!/bin/sh\n");
    lab.write("/home/alice/data.csv", "");
    lab.write("/home/alice/.ssh/config", "");
    lab.write("/home/alice/.npmrc", "script-shell=/bin/bash\n");
    lab.write("/home/alice/project/script", "#!/srv/own/tool\n");
    lab.sh("chmod +x /srv/own/tool /home/alice/project/script").succeeds();
    for (command, hint) in [
        ("/srv/own/tool", "`--ro \"/srv/own/tool\"`"),
        ("./script", "`--ro \"/srv/own/tool\"`"),
        ("cat ../data.csv", "`--ro \"/home/alice/data.csv\"`"),
        ("sh -c 'test -n \"$DATABASE_URL\"'", "`--env DATABASE_URL`"),
        ("ssh -G", "`--ro \"/home/alice/.ssh\"`"),
        ("npm run missing", "lacks script-shell"),
        ("sh -c 'cd /usr; mkdir share/new'", "`--rw \"/usr/share\"`"),
        ("sh -c 'cd /opt; echo > new'", "could not write \"/opt/new\""),
    ] {
        let output = lab
            .sh(&format!("egress run -- {command}"))
            .as_alice()
            .env("DATABASE_URL", "x")
            .output();
        assert!(!output.status.success() && output.stderr.contains(hint), "{command}: {output:?}");
    }
    for script in
        ["cat ../data.csv 2>/dev/null || true", "ls / /etc/passwd . .. ~/ /tmp >/dev/null; false"]
    {
        assert_eq!(lab.run("", script).as_alice().output().stderr, "");
    }
}

#[test]
fn a_run_that_succeeds_names_the_settings_that_would_have_changed_its_build() {
    let lab = Lab::new();
    lab.write("/home/alice/.cargo/config.toml", "[env]\nOPENSSL_DIR = '/opt/ssl'\n");
    lab.write("/home/alice/.npmrc", "prefix=/home/alice/.local\n");
    let said = |script| lab.run("", script).as_alice().succeeds().stderr;
    assert!(said("true cargo build").contains("lacks OPENSSL_DIR"));
    assert_eq!(said("true npm install"), "");
}
