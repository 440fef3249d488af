//! Shows egress at work, with real curl against the lab's mock origins.

use egress_lab::{Lab, Output, Wire, address};

const KEY: &str = "sk-the-real-key";

fn main() {
    let lab = Lab::new();
    lab.resolver.point("api.openai.com", address::ORIGIN);
    println!("This is a sealed lab: every server is a mock, and no packet leaves this machine.");

    let read =
        step(&lab, "A read is allowed.", "--read docs.test", "curl -sS https://docs.test/guide");
    assert!(read.status.success());
    assert_eq!(far_side(&lab), ["GET docs.test/guide"]);

    let write = step(
        &lab,
        "A write is refused.",
        "--read docs.test",
        "curl -sS -d secrets https://docs.test/upload",
    );
    assert!(write.stdout.contains("write-not-allowed"));
    assert!(far_side(&lab).is_empty());

    let script = r#"echo "my key is $OPENAI_API_KEY"; curl -sS -d {} -H "Authorization: Bearer $OPENAI_API_KEY" https://api.openai.com/v1/responses"#;
    let swap = step(&lab, &format!("A key is swapped. Outside, OPENAI_API_KEY={KEY}."), "", script);
    assert!(!swap.stdout.contains(KEY));
    let received = lab.origin.take()[0].header("authorization").unwrap().to_owned();
    println!("   The origin got: Authorization: {received}");
    assert_eq!(received, format!("Bearer {KEY}"));

    let wire = Wire::tap(&lab);
    let script = format!("curl -sS http://{}/latest/meta-data", address::METADATA);
    let direct = step(
        &lab,
        "A direct connection, to a stand-in for cloud metadata, is stopped.",
        "--read '*'",
        &script,
    );
    let packets = wire.packets();
    println!("   The network saw {} packets.", packets.len());
    assert!(!direct.status.success() && packets.is_empty());

    println!("\nIt is all on record.");
    for command in ["egress logs --denied", "egress flows"] {
        println!("\n   $ {command}");
        lab.sh(command).succeeds().stdout.lines().for_each(|line| println!("   {line}"));
    }
}

fn step(lab: &Lab, title: &str, flags: &str, script: &str) -> Output {
    let command = if script.contains('$') { format!("sh -c '{script}'") } else { script.into() };
    let line = format!("egress run {flags} -- {command}").replace("  ", " ");
    println!("\n{title}\n   $ {line}");
    let output = lab.sh(&line).env("OPENAI_API_KEY", KEY).output();
    output.stdout.lines().chain(output.stderr.lines()).for_each(|line| println!("   {line}"));
    output
}

fn far_side(lab: &Lab) -> Vec<String> {
    let requests = lab.origin.take_lines();
    println!(
        "   The origin got: {}",
        if requests.is_empty() { "nothing".into() } else { requests.join(", ") }
    );
    requests
}
