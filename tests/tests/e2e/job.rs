//! A whole job, from its clone to its node's deletion.

use crate::{
    publish::{self, GIT, PUBLISH},
    teardown::{SINGLE_USE, teardown},
};
use egress_lab::{CANARY, Lab};

#[test]
fn a_job_clones_asks_a_model_builds_commits_is_published_and_leaves_nothing() {
    let lab = Lab::new();
    lab.prepare_for_docker();
    lab.configure(&format!("{SINGLE_USE}{PUBLISH}[credentials.OPENAI_API_KEY]"));
    lab.resolver.point("api.openai.com", egress_lab::address::ORIGIN);
    lab.origin.publish(
        "/library.tar",
        lab.pack("echo 'echo from the library' > library.sh; tar cf ../packed library.sh"),
    );
    let _server = publish::serve(
        &lab,
        "put Dockerfile 'FROM tools\nRUN curl -sSf https://packages.test/library.tar | tar x'; save",
    );
    let host =
        || lab.sh("ip -brief link; ip rule; nft list ruleset; cat /proc/mounts").succeeds().stdout;
    let before = host();
    let script = format!(
        r#"{GIT}; git clone -q https://git.test/acme/app.git; cd app; git rev-parse HEAD
        curl -sSf -d '{{}}' -H "Authorization: Bearer $OPENAI_API_KEY" https://api.openai.com/v1/responses > answer
        docker import ../image.tar tools >/dev/null; docker build -q -t app . >/dev/null
        docker run --rm -v "$PWD:/work" app sh -c 'sh /library.sh > /work/output'; docker run -d app sleep 600 >/dev/null
        save 'Add the answer'; git push -q 2>/dev/null || echo cannot push; sleep 600"#
    );
    let job = lab
        .run("--name job --docker --repo acme/app --read git.test --read packages.test", &script)
        .env("OPENAI_API_KEY", CANARY)
        .start();
    let base = job.line();
    assert_eq!(job.line(), "cannot push");
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(&*format!("Bearer {CANARY}")));

    let push = format!(
        "egress publish push --repo app --base {base} --head HEAD --to acme/app --branch answer | tail -1"
    );
    lab.sh(&push)
        .env("OPENAI_API_KEY", CANARY)
        .prints("pushed answer, and opened https://git.test/acme/app/pull/1");
    lab.sh("git -C /srv/git/acme/app.git show answer:answer answer:output")
        .prints("hello from api.openai.com\nfrom the library");

    let (steps, is_clean) = teardown(&lab, "job");
    assert!(is_clean && steps.len() == 8, "{steps:?}");
    assert_eq!(job.finish().status.code(), Some(137));
    assert!(lab.node.processes().is_empty() && lab.node.child_cgroups().is_empty());
    assert_eq!((host(), lab.read("/srv/asked")), (before, "job ok\n".into()));
    lab.sh("ls /run/egress /var/lib/egress | xargs").prints(
        "/run/egress: lock nosuid /var/lib/egress: audit.log ca.crt ca.key flows format jobs used",
    );
    crate::not_run(lab.run("", "true"), &["single-use"]);
}
