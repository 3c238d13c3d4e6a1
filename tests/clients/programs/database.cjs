// Uses PostgreSQL through node-postgres, and prints what it saw as JSON: database.cjs URL.
const { once } = require("node:events");
const { Client } = require("pg");

async function main(connectionString) {
  const [one, other] = [new Client({ connectionString }), new Client({ connectionString })];
  await one.connect();
  await other.connect();
  const { rows } = await one.query("select current_user as role, $1::int + 1 as sum", [1]);
  await one.query("listen news");
  const [[note]] = await Promise.all([once(one, "notification"), other.query("notify news, 'hello'")]);
  console.log(JSON.stringify({ ...rows[0], heard: note.processId === other.processID && note.payload }));
  await Promise.all([one.end(), other.end()]);
}

main(process.argv[2]).catch((error) => {
  console.error(error.code, error.message);
  process.exit(1);
});
