use hccl::{Comm, DeviceBuffer, Operand, ReduceOp::Sum, Result, Stream, SendRecv};

fn input_is_output(comm: &Comm, stream: &Stream, mut x: DeviceBuffer<f32>) -> Result<()> {
    comm.all_reduce(stream, &x, &mut x, Sum)
}

fn two_receives_into_one_buffer(comm: &Comm, stream: &Stream, mut x: DeviceBuffer<f32>) -> Result<()> {
    comm.send_recv(stream, &[SendRecv::recv(&mut x, 1), SendRecv::recv(&mut x, 2)])
}

fn view_outlives_buffer(stream: &Stream, x: DeviceBuffer<f32>) -> Result<Vec<f32>> {
    let view = x.view();
    drop(x);
    stream.download(&view)
}

fn operand_outlives_buffer(stream: &Stream, x: DeviceBuffer<f32>) -> Result<()> {
    let operand = Operand::input(&x);
    drop(x);
    stream.enqueue(&[operand], |_| Ok(()))
}

fn main() {}
