//! Falling back to the mock is never silent.

use crate::shell::Shell;

const NOTICE: &str = "running on the CPU mock";

fn bench(variables: &str) -> Shell {
    Shell::run(&format!(
        "env -i {variables} $HCCL --log off bench all-reduce -p 2 -e 1K -n 1 -w 0"
    ))
}

#[test]
fn auto_says_once_that_it_fell_back_even_with_logging_off() {
    assert_eq!(bench("").expect(0, "").stderr.matches(NOTICE).count(), 1);
    assert_eq!(bench("HCCL_RS_BACKEND=mock").expect(0, "").stderr, "");
}

#[test]
fn an_ascend_variable_makes_a_missing_install_an_error() {
    for name in [
        "ASCEND_HOME_PATH",
        "ASCEND_TOOLKIT_HOME",
        "ASCEND_VISIBLE_DEVICES",
    ] {
        bench(&format!("{name}=0"))
            .expect(1, &format!("{name} is set, but no install was found"))
            .expect(1, "set HCCL_RS_BACKEND=mock");
        bench(&format!("{name}=0 HCCL_RS_BACKEND=mock")).expect(0, "");
    }
}
