// Draws balls and sticks as Plotly meshes, in one scene for the start and one for the relaxed structure.

const SPHERE_RING_COUNT = 12;
const SECTOR_COUNT = 22;
const BOND_RADIUS = 0.12; // Å
const SCENE_PADDING = 1.6; // Å
const SALIENCY_SCALE = [[0, "#eef1f4"], [0.25, "#fdd58a"], [0.6, "#e8741e"], [1, "#7a1500"]];
const LIGHTING = { ambient: 0.55, diffuse: 0.6, specular: 0.25, roughness: 0.5, fresnel: 0.1 };
const DEFAULT_CAMERA = { eye: { x: 0.6, y: -2.4, z: 1.4 }, projection: { type: "orthographic" } };

function computeCrossProduct(a, b) {
  return a.map((_, axis) => a[(axis + 1) % 3] * b[(axis + 2) % 3] - a[(axis + 2) % 3] * b[(axis + 1) % 3]);
}

function normalizeVector(vector) {
  return vector.map((component) => component / Math.hypot(...vector));
}

function createMesh(scene, properties) {
  const geometry = { x: [], y: [], z: [], i: [], j: [], k: [] };
  const lightposition = { x: -300, y: 600, z: -2.5 };
  return { type: "mesh3d", scene, lighting: LIGHTING, lightposition, ...geometry, ...properties };
}

// Adds a surface of `ringCount` + 1 circles to `mesh`, and returns the number of new vertices.
// `getPoint(fraction, cos, sin)` gives the position at a fraction of the axis and an angle around it.
function addSurface(mesh, ringCount, getPoint) {
  const firstVertex = mesh.x.length;
  for (let ring = 0; ring <= ringCount; ring++) {
    for (let sector = 0; sector < SECTOR_COUNT; sector++) {
      const angle = (2 * Math.PI * sector) / SECTOR_COUNT;
      const [x, y, z] = getPoint(ring / ringCount, Math.cos(angle), Math.sin(angle));
      mesh.x.push(x);
      mesh.y.push(y);
      mesh.z.push(z);
      if (ring === ringCount) continue;
      const vertex = firstVertex + ring * SECTOR_COUNT + sector;
      const nextVertex = firstVertex + ring * SECTOR_COUNT + ((sector + 1) % SECTOR_COUNT);
      mesh.i.push(vertex, nextVertex);
      mesh.j.push(vertex + SECTOR_COUNT, vertex + SECTOR_COUNT);
      mesh.k.push(nextVertex, nextVertex + SECTOR_COUNT);
    }
  }
  return mesh.x.length - firstVertex;
}

// Returns one mesh for each element of `frame`.
function createAtomMeshes(frame, scene, colorBySaliency, showLegend) {
  const meshes = new Map();
  frame.positions.forEach(([x, y, z], index) => {
    const symbol = frame.symbols[index];
    const radius = frame.radii[index];
    const saliency = frame.saliency?.[index];
    if (!meshes.has(symbol)) {
      const coloring = colorBySaliency
        ? { intensity: [], coloraxis: "coloraxis" }
        : { color: frame.colors[index], showlegend: showLegend, legendgroup: symbol };
      meshes.set(symbol, createMesh(scene, { name: symbol, hovertext: [], hoverinfo: "text", ...coloring }));
    }
    const mesh = meshes.get(symbol);
    const vertexCount = addSurface(mesh, SPHERE_RING_COUNT, (fraction, cos, sin) => {
      const ringRadius = radius * Math.sin(Math.PI * fraction);
      return [x + ringRadius * cos, y + ringRadius * sin, z + radius * Math.cos(Math.PI * fraction)];
    });
    const saliencyText = saliency == null ? "" : `<br>saliency ${(100 * saliency).toFixed(1)}%`;
    mesh.hovertext.push(...Array(vertexCount).fill(`${symbol}, atom ${frame.atoms[index]}${saliencyText}`));
    mesh.intensity?.push(...Array(vertexCount).fill(saliency));
  });
  return [...meshes.values()];
}

// Returns one mesh with all the bonds of `frame`, or none.
function createBondMeshes(frame, scene) {
  const mesh = createMesh(scene, { color: "#aab3bc", hoverinfo: "skip" });
  for (const bond of frame.bonds) {
    const [start, end] = bond.map((index) => frame.positions[index]);
    const direction = end.map((component, axis) => component - start[axis]);
    const u = normalizeVector(computeCrossProduct(direction, [0.53, 0.31, 0.79]));
    const v = normalizeVector(computeCrossProduct(direction, u));
    addSurface(mesh, 1, (fraction, cos, sin) =>
      start.map((origin, axis) => origin + fraction * direction[axis] + BOND_RADIUS * (cos * u[axis] - sin * v[axis])),
    );
  }
  return frame.bonds.length ? [mesh] : [];
}

// Returns axes that enclose all `frames`, with the same scale along each.
function createSceneAxes(frames) {
  const positions = frames.flatMap((frame) => frame.positions);
  const ranges = [0, 1, 2].map((axis) => {
    const coordinates = positions.map((position) => position[axis]);
    return [Math.min(...coordinates) - SCENE_PADDING, Math.max(...coordinates) + SCENE_PADDING];
  });
  const sizes = ranges.map(([low, high]) => high - low);
  const [x, y, z] = sizes.map((size) => (2.2 * size) / Math.max(...sizes));
  const [xaxis, yaxis, zaxis] = ranges.map((range) => ({ range, visible: false, showspikes: false }));
  return { xaxis, yaxis, zaxis, aspectratio: { x, y, z } };
}

function synchronizeCameras(plot, scenes) {
  plot.removeAllListeners("plotly_relayout");
  plot.on("plotly_relayout", (change) => {
    const changedScenes = scenes.filter((scene) => change[`${scene}.camera`]);
    // This handler's own relayout changes both scenes.
    if (changedScenes.length !== 1 || scenes.length !== 2) return;
    const [changedScene] = changedScenes;
    const camera = change[`${changedScene}.camera`];
    const aspectRatio = change[`${changedScene}.aspectratio`] ?? plot.layout[changedScene].aspectratio;
    const update = {};
    for (const scene of scenes) {
      update[`${scene}.camera`] = structuredClone(camera);
      update[`${scene}.aspectratio`] = { ...aspectRatio };
    }
    Plotly.relayout(plot, update);
  });
}

async function drawStructure(figure, plot, view) {
  const { frames } = view;
  const scenes = ["scene", "scene2"].slice(0, frames.length);
  const colorMenu = figure.querySelector(".color-mode");
  colorMenu.hidden = !frames[0].saliency;
  const meshes = frames.flatMap((frame, index) => {
    const colorBySaliency = colorMenu.value === "saliency" && Boolean(frame.saliency);
    const atomMeshes = createAtomMeshes(frame, scenes[index], colorBySaliency, index === 0);
    return [...atomMeshes, ...createBondMeshes(frame, scenes[index])];
  });

  const colorbar = { title: { text: "Saliency", side: "right" }, tickformat: ".0%", thickness: 12, outlinewidth: 0, len: 0.8 };
  const layout = {
    ...view.layout,
    margin: { l: 0, r: 0, t: 26, b: 26 },
    annotations: [],
    legend: { y: 0, yanchor: "top" },
    coloraxis: { colorscale: SALIENCY_SCALE, cmin: 0, cmax: Math.max(...(frames[0].saliency ?? [1])), colorbar },
  };
  const axes = createSceneAxes(frames);
  const camera = plot.layout?.scene.camera ?? DEFAULT_CAMERA;
  frames.forEach((frame, index) => {
    const domain = { x: [index / frames.length, (index + 1) / frames.length] };
    layout[scenes[index]] = structuredClone({ domain, camera, ...axes });
    const anchor = { x: (index + 0.5) / frames.length, y: 1, xref: "paper", yref: "paper", xanchor: "center", yanchor: "bottom" };
    layout.annotations.push({ text: frame.title, showarrow: false, font: { size: 14 }, ...anchor });
  });
  await drawPlot(plot, meshes, layout, ["tableRotation", "pan3d", "zoom3d"]);
  synchronizeCameras(plot, scenes);
}
