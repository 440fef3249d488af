//! Makes the README's picture of the live view, from the screen of a real one.
//!
//! Fonts leave gaps between block and line characters, so those are drawn as shapes.

use super::*;
use egress_lab::{CANARY, eventually};
use std::{fmt::Write, path::Path};

const COLUMNS: usize = 124;
const ROWS: usize = 30;
/// Of a character, and of the margin, in pixels.
const WIDTH: usize = 8;
const HEIGHT: usize = 16;
const MARGIN: usize = 8;
/// The terminal's eight colours. The last is that of plain text.
const COLOURS: [&str; 8] =
    ["#8b949e", "#ff7b72", "#56d364", "#e3b341", "#79c0ff", "#d2a8ff", "#56d4dd", "#d8dee9"];

const BUILD: &str = r#"for n in $(seq 28); do
    curl -so /dev/null "https://mirror.example.com/zeros?[$((n * 7 % 5 + 1))00000-$((n * 7 % 5 + 1))0000$((n * 5 % 7))]"
    curl -so /dev/null -d "step $n" https://ci.example.com/v1/builds
    [ $n = 12 ] && curl -s https://mirror.example.com:8443/
    sleep 1
done; true"#;

const AGENT: &str = r#"for n in $(seq 28); do
    printf '{"input": "%s"}' "$(seq -s ' ' $((n * 3 % 7 * 900 + 900)))" |
        curl -so /dev/null -d @- -H "Authorization: Bearer $OPENAI_API_KEY" https://api.openai.com/v1/responses
    curl -so /dev/null https://github.com/acme/app
    case $n in
        7) curl -s http://169.254.77.1/ ;;
        19) curl -s -d notes https://paste.example.net/new ;;
        24) curl -s -d pack https://github.com/acme/app.git/git-receive-pack ;;
    esac
    sleep 1
done; true"#;

#[derive(Clone, Copy, PartialEq)]
struct Pen {
    colour: usize,
    is_bold: bool,
}

const PLAIN: Pen = Pen { colour: 7, is_bold: false };

/// Its figures differ each time, so only the headings are compared with the picture in the manual.
#[test]
fn the_picture_of_the_live_view_is_current() {
    let lab = lab();
    let watch =
        format!("tmux -u new -d -x {COLUMNS} -y {ROWS} 'egress flows --watch' >/dev/null 2>&1");
    lab.sh(&watch).succeeds();
    let jobs = [
        lab.run("--name build-42 --read mirror.example.com --write ci.example.com", BUILD),
        lab.run("--name agent-7 --read @github", AGENT).env("OPENAI_API_KEY", CANARY),
    ];
    for job in jobs.map(|job| job.start()) {
        assert!(job.finish().status.success());
    }
    let screen = || lab.sh("tmux -u capture-pane -p -e").succeeds().stdout;
    eventually("the last denial is shown", || screen().contains("git-receive-pack"));
    let picture = draw(&screen());
    let file = Path::new(&std::env::var("EGRESS_BIN").unwrap()).with_file_name("flows.svg");
    std::fs::write(&file, &picture).unwrap();

    let headings = |picture: &str| {
        let bold = picture.lines().filter(|line| line.contains("bold\">"));
        Vec::from_iter(bold.map(|line| line.split(['<', '>']).nth(2).unwrap().to_owned()))
    };
    assert!(!headings(&picture).is_empty());
    assert_eq!(
        headings(&picture),
        headings(&page::read("docs/flows.svg")),
        "copy {file:?} to docs"
    );
}

fn draw(screen: &str) -> String {
    let (width, height) = (COLUMNS * WIDTH + 2 * MARGIN, ROWS * HEIGHT + 2 * MARGIN);
    let mut picture = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="13">
<rect width="{width}" height="{height}" rx="6" fill="#16181d"/>
"##
    );
    let (mut pen, mut lines, mut bars) = (PLAIN, String::new(), COLOURS.map(|_| String::new()));
    for (row, line) in screen.lines().enumerate() {
        let (mut x, y) = (MARGIN, MARGIN + row * HEIGHT);
        let is_letter = |c: char| c != ' ' && !('\u{2500}'..='\u{259f}').contains(&c);
        let cells = cells(line, &mut pen);
        for word in cells.chunk_by(|a, b| a.1 == b.1 && is_letter(a.0) && is_letter(b.0)) {
            let (first, Pen { colour, is_bold }) = word[0];
            if is_letter(first) {
                let text = String::from_iter(word.iter().map(|cell| cell.0));
                let text = text.replace('&', "&amp;").replace('<', "&lt;");
                let (base, length, fill) =
                    (y + HEIGHT * 3 / 4, word.len() * WIDTH, COLOURS[colour]);
                let weight = if is_bold { r#" font-weight="bold""# } else { "" };
                writeln!(picture, r#"<text x="{x}" y="{base}" textLength="{length}" fill="{fill}"{weight}>{text}</text>"#).unwrap();
            } else if ('▁'..='█').contains(&first) {
                let height = (first as usize - '▁' as usize + 1) * HEIGHT / 8;
                write!(bars[colour], "M{x} {}h{WIDTH}v-{height}h-{WIDTH}z", y + HEIGHT).unwrap();
            } else {
                lines += &border(first, x, y);
            }
            x += word.len() * WIDTH;
        }
    }
    for (shape, fill) in bars.iter().zip(COLOURS).filter(|(shape, _)| !shape.is_empty()) {
        writeln!(picture, r#"<path fill="{fill}" d="{shape}"/>"#).unwrap();
    }
    picture + &format!("<path fill=\"none\" stroke=\"{}\" d=\"{lines}\"/>\n</svg>\n", COLOURS[0])
}

/// Returns the path of a box's character whose cell starts at this point.
fn border(character: char, x: usize, y: usize) -> String {
    let (right, bottom, centre, middle) = (x + WIDTH, y + HEIGHT, x + WIDTH / 2, y + HEIGHT / 2);
    match character {
        ' ' => String::new(),
        '─' => format!("M{x} {middle}H{right}"),
        '│' => format!("M{centre} {y}V{bottom}"),
        '┌' => format!("M{right} {middle}H{centre}V{bottom}"),
        '┐' => format!("M{x} {middle}H{centre}V{bottom}"),
        '└' => format!("M{right} {middle}H{centre}V{y}"),
        '┘' => format!("M{x} {middle}H{centre}V{y}"),
        _ => panic!("there is no shape for {character:?}"),
    }
}

/// Reads a line of tmux's, whose only escapes are those that change the pen.
fn cells(line: &str, pen: &mut Pen) -> Vec<(char, Pen)> {
    let mut parts = line.split("\x1b[");
    let mut cells = Vec::from_iter(parts.next().unwrap().chars().map(|c| (c, *pen)));
    for part in parts {
        let (codes, text) = part.split_once('m').unwrap();
        for code in codes
            .replace("38;5;9", "31")
            .replace("38;5;", "3")
            .split(';')
            .map(|code| code.parse().unwrap())
        {
            match code {
                0 => *pen = PLAIN,
                1 => pen.is_bold = true,
                30..=37 | 90..=97 => pen.colour = code % 10,
                39 => pen.colour = PLAIN.colour,
                49 => {}
                _ => panic!("there is no pen for {codes:?}"),
            }
        }
        cells.extend(text.chars().map(|c| (c, *pen)));
    }
    cells
}
