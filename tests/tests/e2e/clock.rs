//! A date of the lab's own.

use egress_lab::Lab;

/// The date is as many days ahead as /etc/days has bytes.
const LIBRARY: &str = r#"#include <sys/stat.h>
    #include <sys/syscall.h>
    #include <time.h>
    #include <unistd.h>
    int clock_gettime(clockid_t clock, struct timespec *now) {
        struct stat days;
        int result = syscall(SYS_clock_gettime, clock, now);
        if (clock == CLOCK_REALTIME && !stat("/etc/days", &days)) now->tv_sec += days.st_size * 86400;
        return result;
    }
    time_t time(time_t *out) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        return out ? *out = now.tv_sec : now.tv_sec;
    }"#;

pub fn install(lab: &Lab) {
    set_ahead(lab, 0);
    crate::preload(lab, LIBRARY);
}

pub fn set_ahead(lab: &Lab, days: u32) {
    lab.sh(&format!("truncate -s {days} /etc/days")).succeeds();
}
