use hccl::{
    Comm, Result, Stream,
    pipeline::{Handle, Pipeline, kind::AllReduce},
};

fn two_pipelines_on_one_communicator(comm: &mut Comm) -> Result<()> {
    let first = Pipeline::new(&mut *comm)?;
    let _second = Pipeline::new(&mut *comm)?;
    first.finalize().map(drop)
}

fn a_commit_after_the_end(p: Pipeline, s: &Stream, sum: &Handle<AllReduce<f32>>) -> Result<()> {
    p.finalize()?;
    p.commit(s, sum)
}

fn main() {}
