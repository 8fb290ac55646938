"""Flags that say where a launched server runs."""

import argparse

from benchmarks.launchers.settings import DEFAULT_IMAGE


def add_launchers(parser: argparse.ArgumentParser) -> None:
    ssh = parser.add_argument_group("over SSH", "Runs --launch on another machine, which needs python3.")
    ssh.add_argument("--ssh", metavar="[USER@]HOST[:PORT]")
    ssh.add_argument("--ssh-key", metavar="FILE", help="a private key (default: the worker's own)")
    ssh.add_argument("--ssh-host-key", metavar="FILE", help="the machine's public key (default: known_hosts)")
    ssh.add_argument("--ssh-direct", action="store_true", help="listen on every interface there, and use no tunnel")
    docker = parser.add_argument_group("in Docker", "Runs --launch in a container, here or over SSH.")
    docker.add_argument("--docker", nargs="?", const=DEFAULT_IMAGE, metavar="IMAGE", help=f"default: {DEFAULT_IMAGE}")
    docker.add_argument("--docker-gpus", metavar="all|none|A,B", help="default: all")
    docker.add_argument("--docker-shm-size", metavar="SIZE", help="such as 16g (default: the host's shared memory)")
    docker.add_argument("--docker-cache", metavar="FOLDER", help="for models (default: ~/.cache/huggingface)")
    cluster = parser.add_argument_group("on Kubernetes", "In place of --launch: the Deployment's own command is tuned.")
    cluster.add_argument("--kubernetes", metavar="NAMESPACE/DEPLOYMENT")
    cluster.add_argument("--kubernetes-url", metavar="URL", help="of its Service, as workers reach it")
    cluster.add_argument("--kubernetes-container", metavar="NAME", help="if its pods have several")
    cluster.add_argument("--kubernetes-context", metavar="NAME", help="default: the kubeconfig's current one")
    cluster.add_argument("--kubeconfig", metavar="FILE", help="default: the worker's own, or its pod's account")
    cluster.add_argument("--gitops", choices=["auto", "yes", "no"], help="yes: change nothing, and give a patch")
