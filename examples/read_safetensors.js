// Print the float32 arrays of a safetensors file as JSON, with nothing but Node.js:
//
//     gpupickle convert model.pkl model.safetensors
//     node examples/read_safetensors.js model.safetensors

const file = require("node:fs").readFileSync(process.argv[2]);
const start = 8 + Number(file.readBigUInt64LE(0));
const header = JSON.parse(file.toString("utf8", 8, start));

const arrays = {};
for (const [name, { dtype, shape, data_offsets: offsets }] of Object.entries(header)) {
  if (dtype !== "F32") continue;
  const values = [];
  for (let at = offsets[0]; at < offsets[1]; at += 4) values.push(file.readFloatLE(start + at));
  arrays[name] = { shape, values };
}
console.log(JSON.stringify(arrays));
