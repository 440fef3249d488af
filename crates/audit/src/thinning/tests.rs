use super::RECORDS_DROPPED;
use crate::{archive::Archive, directory::Directory, log::Log, reader::Reader};
use egress_policy::Rotation;
use serde_json::{Value, json};
use std::{fs, ops::Range};
use tempfile::TempDir;

const ROTATION: Rotation = Rotation { max_mib: 1, keep: 2 };

struct State(TempDir);

impl State {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Returns once the log has been thinned, and checks its size.
    fn write(&self, lines: impl IntoIterator<Item = String>) {
        let directory = Directory::open(self.0.path()).unwrap().into();
        let mut lines = lines.into_iter().collect::<String>().into_bytes();
        Log::open(directory, ROTATION).unwrap().append(&mut lines).unwrap();
        let files = self.0.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap());
        let sizes: Vec<_> = files.filter(fs::Metadata::is_file).map(|file| file.len()).collect();
        assert!(sizes.len() <= 3 && sizes.iter().all(|size| *size <= 1 << 20), "{sizes:?}");
    }

    fn read(&self) -> Vec<Value> {
        read_new(&mut Reader::new(self.0.path()))
    }
}

fn read_new(reader: &mut Reader) -> Vec<Value> {
    let mut records = Vec::new();
    let add = |line: &[u8]| {
        records.push(serde_json::from_slice(line)?);
        Ok(())
    };
    reader.read(add).unwrap();
    records
}

fn line(sandbox: &str, fields: &str) -> String {
    format!("{{\"time\":\"2027-01-02T09:03:41.377Z\",\"sandbox\":\"{sandbox}\",{fields}}}\n")
}

fn start(sandbox: &str) -> [String; 1] {
    [line(sandbox, r#""kind":"agent","verdict":"allow","event":"start""#)]
}

/// It takes about 1 KiB, and has its number as its `pid`.
fn request(sandbox: &str, number: u32, fields: &str) -> String {
    let path = "a".repeat(880);
    line(sandbox, &format!(r#""kind":"http",{fields},"path":"/{path}","pid":{number}"#))
}

fn reads(sandbox: &str, numbers: Range<u32>) -> impl Iterator<Item = String> {
    let fields = r#""verdict":"allow","host":"a.example","method":"GET","bytes_in":2"#;
    numbers.map(move |number| request(sandbox, number, fields))
}

fn numbers(records: &[Value], sandbox: &str) -> Vec<u64> {
    let own = records.iter().filter(|record| record["sandbox"] == sandbox);
    own.filter_map(|record| record["pid"].as_u64()).collect()
}

/// How many decisions the records that have all of `fields` stand for.
fn decisions(records: &[Value], fields: Value) -> u64 {
    let fields = fields.as_object().unwrap();
    let wanted = records.iter().filter(|one| fields.iter().all(|(key, value)| one[key] == *value));
    wanted.map(|record| record["count"].as_u64().unwrap_or(1)).sum()
}

#[test]
fn a_flood_takes_room_only_from_itself_and_leaves_its_first_and_last_records_and_its_counts() {
    let state = State::new();
    state.write(start("quiet").into_iter().chain(reads("quiet", 0..500)));
    let denial = request("loud", 50_000, r#""verdict":"deny","host":"b.example","method":"GET""#);
    let flood = start("loud").into_iter().chain(reads("loud", 0..2000)).chain([denial]);
    state.write(flood.chain(reads("loud", 2000..12_000)));
    let records = state.read();
    assert!(numbers(&records, "quiet").into_iter().eq(0..500));
    let kept = numbers(&records, "loud");
    assert!(kept.starts_with(&[0, 1, 2]) && kept.contains(&50_000), "{kept:?}");
    assert!(kept.ends_with(&Vec::from_iter(11_000..12_000)), "{kept:?}");
    let summary: Vec<_> = records.iter().filter(|one| one["event"] == RECORDS_DROPPED).collect();
    let dropped = 12_001 - kept.len();
    let expected = json!({
        "time": "2027-01-02T09:03:41.377Z", "sandbox": "loud", "kind": "http", "verdict": "allow",
        "host": "a.example", "method": "GET", "bytes_in": 2 * dropped, "event": RECORDS_DROPPED,
        "count": dropped,
    });
    assert_eq!(summary, [&expected]);
}

#[test]
fn a_job_that_takes_an_earlier_ones_name_is_another_sandbox() {
    let state = State::new();
    state.write(start("ci").into_iter().chain(reads("ci", 0..500)));
    state.write(start("ci").into_iter().chain(reads("ci", 500..8000)));
    assert!(numbers(&state.read(), "ci").starts_with(&Vec::from_iter(0..550)));
}

#[test]
fn two_floods_are_cut_to_the_same_size() {
    let state = State::new();
    state.write(reads("early", 0..4000).chain(reads("late", 0..6000)));
    let records = state.read();
    let current = fs::read_to_string(state.0.path().join("audit.log")).unwrap().lines().count();
    let [early, late] = ["early", "late"].map(|name| numbers(&records, name).len());
    assert!(early > 900 && early.abs_diff(late - current) < 5, "{early} {late} {current}");
}

#[test]
fn a_spray_of_hosts_and_methods_leaves_a_small_summary_that_still_names_a_keyed_write() {
    let state = State::new();
    let spray = |numbers: Range<u32>| {
        numbers.map(|n| {
            request("job", n, &format!(r#""verdict":"deny","host":"n{n}.example","method":"M{n}""#))
        })
    };
    let keyed = r#""verdict":"allow","host":"api.example","method":"POST","credential":"KEY""#;
    let writes = (0..200).map(|number| request("job", number, keyed));
    state.write(spray(0..2000).chain(writes).chain(spray(2000..10_000)));
    let records = state.read();
    assert!(records.iter().filter(|one| one["event"] == RECORDS_DROPPED).count() < 40);
    assert_eq!(decisions(&records, json!({"verdict": "deny"})), 10_000);
    let keyed = json!({"host": "api.example", "method": "POST", "credential": "KEY"});
    assert_eq!(decisions(&records, keyed), 200);
    assert!(decisions(&records, json!({"credential": "KEY", "event": RECORDS_DROPPED})) > 100);
}

#[test]
fn when_only_first_records_are_left_the_sandboxes_that_have_been_silent_longest_go_whole() {
    let state = State::new();
    let job = |number: u32| {
        let name = format!("job{number}");
        let lines: Vec<_> = start(&name).into_iter().chain(reads(&name, 0..20)).collect();
        lines
            .into_iter()
            .chain(reads("lasting", number..number + 1).filter(move |_| number.is_multiple_of(10)))
    };
    state.write((0..400).flat_map(job));
    let records = state.read();
    let kept: Vec<_> = (0..400).map(|job| numbers(&records, &format!("job{job}")).len()).collect();
    assert!(kept.is_sorted() && kept.iter().all(|kept| [0, 20].contains(kept)), "{kept:?}");
    assert_eq!((kept[0], kept[310], numbers(&records, "lasting").len()), (0, 20, 40));
    assert_eq!(decisions(&records, json!({"kind": "http"})), 400 * 20 + 40);
    assert_eq!(records.iter().filter(|one| one["event"] == RECORDS_DROPPED).count(), 2);
}

#[test]
fn a_follower_whose_file_has_been_thinned_goes_on_with_the_next() {
    let state = State::new();
    let others = (0..100).flat_map(|job| reads(&format!("job{job}"), 0..20).collect::<Vec<_>>());
    state.write(others.chain(reads("loud", 0..900)));
    let mut follower = Reader::new(state.0.path());
    read_new(&mut follower);
    state.write(reads("loud", 900..1500));
    assert!(numbers(&state.read(), "loud").len() < 1500);
    let new = read_new(&mut follower);
    assert!(numbers(&new, "loud").into_iter().eq(900..1500));
    assert_eq!((new.len(), follower.has_gap), (600, false));
}

#[test]
fn a_replacement_that_was_cut_short_is_finished_if_it_was_ready_and_else_forgotten() {
    let state = State::new();
    let put = |name: &str, number| {
        let path = state.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, request("job", number, r#""verdict":"allow""#)).unwrap();
    };
    // The newest of two has been moved already.
    for (name, number) in [
        ("audit.log.3", 90),
        ("audit.log.2", 91),
        ("rotation/ready/audit.log.2", 1),
        ("audit.log.1", 2),
        ("audit.log", 3),
    ] {
        put(name, number);
    }
    assert_eq!(numbers(&state.read(), "job"), [1, 2, 3]);
    put("rotation/new/0", 92);
    Archive::lock(Directory::open(state.0.path()).unwrap().into()).unwrap();
    assert_eq!(numbers(&state.read(), "job"), [1, 2, 3]);
    assert_eq!(state.0.path().join("rotation").read_dir().unwrap().count(), 0);
}
