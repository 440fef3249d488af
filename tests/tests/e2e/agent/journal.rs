//! No record is lost when the agent or its proxy is killed.

use super::*;
use crate::journal::{OPEN_FLOWS, POLICY, expect_interrupted, kill_all, wait_for_open_flows};
use egress_lab::eventually;
use rustix::process::{Signal, kill_process};
use serde_json::json;

#[test]
fn what_the_agent_has_forwarded_is_logged_once_whichever_of_its_processes_are_killed() {
    for (victim, next) in [("proxy", "stop"), ("agent", "start"), ("all", "start"), ("all", "logs")]
    {
        let lab = node(POLICY);
        attach_cgroup(&lab, "job", "");
        let job = python_worker(&lab, "job", OPEN_FLOWS).start();
        wait_for_open_flows(&lab, &job);
        match victim {
            "proxy" => {
                crate::kill(&lab, "egress-proxy");
                eventually("it has been replaced", || {
                    !lab.records(json!({"event": "proxy-restart"})).is_empty()
                });
            }
            "agent" => {
                kill_process(agent(&lab), Signal::KILL).unwrap();
                eventually("its proxy has ended too", || {
                    lab.node.processes().iter().all(|(_, name)| !name.starts_with("egress"))
                });
            }
            _ => kill_all(&lab),
        }
        egress(&lab, next);
        job.finish();
        expect_interrupted(&lab);
    }
}

#[test]
fn a_proxy_that_outlives_its_agent_adds_no_second_record() {
    let lab = node(POLICY);
    attach_cgroup(&lab, "job", "");
    let job = python_worker(&lab, "job", OPEN_FLOWS).start();
    wait_for_open_flows(&lab, &job);
    let (agent, proxy) = (agent(&lab), crate::process(&lab, "egress-proxy"));
    kill_process(proxy, Signal::STOP).unwrap();
    kill_process(agent, Signal::KILL).unwrap();
    job.finish();
    eventually("the journal is adopted", || egress(&lab, "logs").contains("interrupted"));
    kill_process(proxy, Signal::CONT).unwrap();
    eventually("the proxy has ended", || lab.node.processes().is_empty());
    egress(&lab, "start");
    expect_interrupted(&lab);
}
