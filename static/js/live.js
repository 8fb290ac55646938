// A job's events over a WebSocket. After a drop it asks for those after the last one seen, so none is lost.

const RETRY_MS = 1000;
const LOST_ACCESS = 4403;

export function followEvents(stream, { onEvents, onConnection }) {
  let after = 0;
  const connect = () => {
    const scheme = location.protocol === "https:" ? "wss" : "ws";
    const socket = new WebSocket(`${scheme}://${location.host}/ws/jobs/${stream}/?after=${after}`);
    socket.onopen = () => onConnection(true);
    socket.onmessage = (message) => {
      const { events } = JSON.parse(message.data);
      after = events.at(-1).sequence;
      onEvents(events);
    };
    socket.onclose = ({ code }) => {
      if (code === LOST_ACCESS) return location.reload();
      onConnection(false);
      setTimeout(connect, RETRY_MS * (0.5 + Math.random())); // So that a restarted server's viewers do not all come at once.
    };
  };
  connect();
}
