/** What the center shows as this edge's release. A test keeps it equal to the package's version. */
export const RELEASE = "typescript/0.3.0";
