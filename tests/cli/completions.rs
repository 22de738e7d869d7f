use std::process::Command;

use crate::support::{BINARY, messages};

#[test]
fn bash_completes_commands_flags_and_choices() {
    for (words, wanted) in [
        ("oth", "othello"),
        ("othello train --res", "--resume --restarts"),
        ("train --precision b", "bf16"),
    ] {
        let script = format!(
            r#"eval "$("$0" completions bash)"
            COMP_WORDS=(shardwise {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _shardwise shardwise "${{COMP_WORDS[COMP_CWORD]}}" "${{COMP_WORDS[COMP_CWORD - 1]}}"
            echo "${{COMPREPLY[*]}}""#
        );
        let output = Command::new("bash").args(["-c", &script, BINARY]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), wanted, "{}", messages(&output));
    }
}
