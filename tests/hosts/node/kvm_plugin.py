"""A device plugin that gives pods the test host's /dev/kvm, under KubeVirt's name for it.

Its few messages are encoded by hand, so that it needs no copy of the kubelet's .proto file.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

FOLDER = "unix:///var/lib/kubelet/device-plugins"
SOCKET, RESOURCE, DEVICE = b"kvm.sock", b"devices.kubevirt.io/kvm", b"/dev/kvm"


def message(*fields):
    """A protobuf message whose fields 1, 2, … are these short strings or messages."""
    return b"".join(bytes([n << 3 | 2, len(it)]) + it for n, it in enumerate(fields, 1) if it)


def list_and_watch(_request, _context):
    yield b"".join(message(message(b"%d" % number, b"Healthy")) for number in range(8))
    threading.Event().wait()


def allocate(_request, _context):
    """The kubelet asks for one container at a time."""
    devices = message(None, None, message(DEVICE, DEVICE, b"rw"))
    return message(devices)


methods = {
    "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: message()),
    "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
}
kubelet = grpc.insecure_channel(f"{FOLDER}/kubelet.sock", [("grpc.default_authority", "localhost")])
# A kubelet that starts removes the plugins' sockets.
grpc.channel_ready_future(kubelet).result()
handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
server = grpc.server(ThreadPoolExecutor(), [handler])
server.add_insecure_port(f"{FOLDER}/{SOCKET.decode()}")
server.start()
kubelet.unary_unary("/v1beta1.Registration/Register")(message(b"v1beta1", SOCKET, RESOURCE))
server.wait_for_termination()
